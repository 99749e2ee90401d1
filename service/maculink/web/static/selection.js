// Selecting unflagged studies on the worklist, to acknowledge them together.

const form = document.getElementById("acknowledge-many");
const selectAll = form.querySelector("[data-select-all]");
const listCheckboxes = () => [...document.querySelectorAll("[data-selectable]")];

function updateSelectionBar() {
  const checkboxes = listCheckboxes();
  const selectedCount = checkboxes.filter((checkbox) => checkbox.checked).length;
  selectAll.checked = selectedCount > 0 && selectedCount === checkboxes.length;
  form.querySelector("[data-selected-count]").textContent = selectedCount ? `(${selectedCount})` : "";
  form.querySelector("button").disabled = !selectedCount;
}

selectAll.addEventListener("change", () => {
  for (const checkbox of listCheckboxes()) checkbox.checked = selectAll.checked;
});
document.addEventListener("change", updateSelectionBar);
document.addEventListener("page-updated", updateSelectionBar);
updateSelectionBar();
