// Names the points of charts and heat maps. A mouse shows those under it, a click or a tap pins the list, and the
// arrow keys go through them one by one.
const PLOTS = "figure .chart, .heat";
const REACH = 24; // pixels from the pointer to the nearest point
const OVERLAP = { mouse: 6, touch: 12 }; // pixels between points that it cannot tell apart
const MOST_UNPINNED = 5;
const tip = document.getElementById("tip");
const cursor = document.getElementById("cursor");

function pointOf(node) {
  const { x, y, width, height } = node.getBoundingClientRect();
  return { x: x + width / 2, y: y + height / 2, text: node.dataset.tip, key: node.dataset.key, node };
}

function pointsOf(plot) {
  const corners = all("[data-tips]", plot).flatMap((line) => {
    const [tips, matrix] = [line.dataset.tips.split("\n"), line.getScreenCTM()];
    return [...line.points].map((corner, index) => {
      const { x, y } = corner.matrixTransform(matrix);
      return { x, y, text: `${line.dataset.name}\n${tips[index]}`, key: line.dataset.key, node: line };
    });
  });
  return [...all("[data-tip]", plot).map(pointOf), ...corners];
}

function pointsAt({ target, clientX, clientY, pointerType }) {
  const chart = target.closest("figure .chart");
  if (!chart) return [target.closest("[data-tip]")].filter(Boolean).map(pointOf);
  const gap = (point, other = { x: clientX, y: clientY }) => Math.hypot(point.x - other.x, point.y - other.y);
  const points = pointsOf(chart).sort((a, b) => gap(a) - gap(b));
  if (!points.length || gap(points[0]) > REACH) return [];
  return points.filter((point) => gap(point, points[0]) <= (OVERLAP[pointerType] ?? OVERLAP.touch));
}

function showTip(points, { pinned = false, heading = "" } = {}) {
  const [first] = points;
  for (const cell of all(".pointed")) cell.classList.remove("pointed");
  tip.hidden = !first;
  tip.classList.toggle("pinned", pinned && !tip.hidden);
  cursor.hidden = !first?.node.closest("svg");
  if (!first) return;
  first.node.classList.add("pointed");
  const element = (name, textContent) => Object.assign(document.createElement(name), { textContent });
  const entries = points.slice(0, pinned ? undefined : MOST_UNPINNED).map(({ text, key }) => {
    const entry = element(pinned && key ? "button" : "div", text);
    if (key) entry.dataset.key = key;
    return entry;
  });
  tip.replaceChildren(...(heading ? [element("p", heading)] : []), ...entries);
  tip.scrollTop = 0;

  const place = (node, x, y) => Object.assign(node.style, { left: `${x + scrollX}px`, top: `${y + scrollY}px` });
  place(cursor, first.x, first.y);
  place(tip, 0, 0);
  const left = Math.min(first.x + 14, document.documentElement.clientWidth - tip.offsetWidth - 8);
  const fitsBelow = first.y + 16 + tip.offsetHeight < innerHeight;
  place(tip, Math.max(8, left), fitsBelow ? first.y + 16 : first.y - 16 - tip.offsetHeight);
}
const hideTip = () => showTip([]);

document.addEventListener("pointermove", (event) => {
  if (event.pointerType === "touch" || tip.matches(".pinned")) return;
  const points = pointsAt(event);
  showTip(points, { heading: points.length > MOST_UNPINNED ? `${points.length} points here. Click to list them all.` : "" });
});

// Not every browser's click says what made it, so its pointerdown is asked.
let pointerType;
document.addEventListener("pointerdown", (event) => (pointerType = event.pointerType));
document.addEventListener("click", ({ target, clientX, clientY }) => {
  const entry = target.closest("#tip [data-key]");
  if (entry) {
    hideTip();
    reveal(entry.dataset.key);
  } else if (!tip.contains(target)) {
    const points = pointsAt({ target, clientX, clientY, pointerType });
    const heading = points.length > 1 ? `${points.length} points here. Choose one to find its row.` : "Choose it to find its row.";
    showTip(points, { pinned: true, heading: points[0]?.key && heading });
  }
});
document.addEventListener("keydown", ({ key }) => key === "Escape" && hideTip());
addEventListener("resize", hideTip);

for (const plot of all(PLOTS)) {
  let at = 0;
  const inOrder = () => (plot.matches(".heat") ? pointsOf(plot) : pointsOf(plot).sort((a, b) => a.x - b.x || a.y - b.y));
  function step(to) {
    const { length } = inOrder();
    if (!length) return;
    at = (to + length) % length;
    inOrder()[at].node.scrollIntoView({ block: "nearest", inline: "nearest" });
    showTip([inOrder()[at]], { heading: `${at + 1} of ${length}. The arrow keys move, and Enter finds its row.` });
  }
  plot.tabIndex = 0;
  if (plot.matches(".chart")) plot.setAttribute("role", "application"); // a screen reader then passes the arrows on
  plot.addEventListener("focus", () => plot.matches(":focus-visible") && step(at));
  plot.addEventListener("blur", () => tip.matches(".pinned") || hideTip());
  plot.addEventListener("keydown", (event) => {
    const to = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: -1 }[event.key];
    if (to !== undefined && !event.altKey) {
      event.preventDefault();
      step(to);
    } else if (event.key === "Enter") tip.querySelector("[data-key]")?.click();
  });
}
