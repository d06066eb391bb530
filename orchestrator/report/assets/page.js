"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const table = document.getElementById("trials");
const rows = [...table.tBodies[0].rows];
const filters = document.getElementById("filters");
const tip = document.getElementById("tip");

// Each word typed must occur in the row's labels or note.
const texts = new Map(rows.map((row) => [row, all("td:not(.n)", row).map((cell) => cell.textContent).join(" ").toLowerCase()]));
function filter() {
  const { search, status, bits, front } = filters.elements;
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) {
    row.hidden = !(
      words.every((word) => texts.get(row).includes(word)) &&
      ["", row.dataset.status].includes(status.value) &&
      ["", row.dataset.bits].includes(bits.value) &&
      (!front.checked || "front" in row.dataset)
    );
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${rows.length} shown`;
}
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
filter();

// Whatever the order, each dataset's rows stay together and rows that are not ranked stay last.
const collator = new Intl.Collator("en", { numeric: true });
function sort(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of all("th", table)) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = (a, b) => {
    if (!heading.classList.contains("n")) return sign * collator.compare(a.textContent.trim(), b.textContent.trim());
    const [x, y] = [a.dataset.v, b.dataset.v];
    return x === undefined || y === undefined ? (x === undefined) - (y === undefined) : sign * (x - y);
  };
  const at = heading.cellIndex;
  const sorted = [...rows].sort((a, b) => a.dataset.group - b.dataset.group || compare(a.cells[at], b.cells[at]));
  table.tBodies[0].append(...sorted);
}

function reveal(key) {
  const row = rows.find((candidate) => candidate.dataset.trial === key);
  if (row.hidden) {
    filters.reset();
    filter();
  }
  for (const other of rows) other.classList.toggle("found", other === row);
  row.scrollIntoView({ block: "center" });
}

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text); // enough to copy by hand where the clipboard is refused
  await navigator.clipboard?.writeText(text.textContent).then(() => (button.textContent = "Copied"), () => {});
}

document.addEventListener("click", ({ target }) => {
  let found;
  if ((found = target.closest("#trials th"))) sort(found);
  else if ((found = target.closest("[data-key]"))) reveal(found.dataset.key);
  else if ((found = target.closest(".snippet button"))) copy(found);
  else if ((found = target.closest(".tabs button"))) {
    all(".tabs button").forEach((button, index) => {
      button.setAttribute("aria-pressed", button === found);
      all(".board")[index].hidden = button !== found;
    });
  }
});

for (const select of all("select.recipe")) {
  select.addEventListener("input", () => {
    all(".heat", select.closest(".card")).forEach((map, index) => (map.hidden = index !== select.selectedIndex));
  });
}

document.addEventListener("pointermove", ({ target, clientX, clientY }) => {
  const source = target.closest?.("[data-tip]");
  tip.hidden = !source;
  if (!source) return;
  tip.textContent = source.dataset.tip;
  tip.style.left = "0";
  tip.style.left = `${Math.max(4, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
});
addEventListener("scroll", () => (tip.hidden = true));
