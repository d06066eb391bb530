"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
function onClick(selector, act) {
  document.addEventListener("click", ({ target }) => {
    const found = target.closest(selector);
    if (found) act(found);
  });
}

// A night that never began writes no page, so only its age shows that the last verdict is stale.
for (const time of all("time")) {
  const days = Math.floor((Date.now() - Date.parse(time.dateTime)) / 86400e3);
  if (days >= 2) time.after(`, ${days} days ago`);
}

onClick(".snippet button", async (button) => {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text); // enough to copy by hand where the clipboard is refused
  await navigator.clipboard?.writeText(text.textContent).then(() => (button.textContent = "Copied"), () => {});
  setTimeout(() => (button.textContent = "Copy"), 2000);
});

for (const select of all("select.recipe")) {
  select.addEventListener("input", () => {
    all(".heat", select.closest(".card")).forEach((map, index) => (map.hidden = index !== select.selectedIndex));
  });
}
