// Shows the answer to the chosen runtime and budget. The page holds every answer already, so no rule is applied here.
function answerTo(form) {
  const { runtime, goal, budget } = form.elements;
  const group = all("[data-runtime]", form.parentElement).find((each) => each.dataset.runtime === (runtime?.value ?? ""));
  const named = (name) => group.querySelector(`[data-case=${name}]`);
  if (named("refused")) return named("refused");
  if (goal.value === "recommended") return named("recommended");
  if (!budget.validity.valid) return named("invalid");
  if (budget.value === "") return named("unlimited");
  return all("[data-from]", group).findLast((step) => Number(step.dataset.from) <= budget.valueAsNumber) ?? named("none");
}

function choose(form) {
  const answer = answerTo(form);
  for (const each of all(".answer", form.parentElement)) each.hidden = each !== answer;
  for (const blank of all(".budget", answer)) blank.textContent = form.elements.budget.value;
  const picked = all(".answer:not([hidden])").map((each) => each.dataset.pick);
  for (const each of all(".call-out, tr[data-key], tr[data-trial]")) {
    each.classList.toggle("picked", picked.includes(each.dataset.key ?? each.dataset.trial));
  }
}

for (const form of all("form.question")) {
  form.addEventListener("input", ({ target }) => {
    if (target.name === "budget") form.elements.goal.value = "budget";
    choose(form);
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  choose(form);
}

onClick("[data-budget]", (button) => {
  const { budget } = button.closest(".verdict").querySelector("form").elements;
  budget.value = button.dataset.budget;
  budget.dispatchEvent(new Event("input", { bubbles: true }));
});
