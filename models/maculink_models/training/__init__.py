"""Making and scoring bundles: what OCT and fundus recipes share."""
