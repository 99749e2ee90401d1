"""Assembly of graded instances into photographs and OCT scans."""
