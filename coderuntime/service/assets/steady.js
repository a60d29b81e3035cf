// A click is aimed some time before it lands. So a control that decides something rests for a moment when it
// comes, moves or gets another subject: a click on it then was meant for what was there before.
const REST_MS = 500;
const resting = new Map();

export const rests = (subject) => resting.has(subject);

function places() {
  const controls = [...document.querySelectorAll("[data-decides]")];
  return new Map(controls.map((each) => [each.dataset.decides, each.getBoundingClientRect().top]));
}

export function drawSteadily(draw) {
  const before = places();
  draw();
  const moved = [...places()].filter(([subject, top]) => !(Math.abs(top - before.get(subject)) < 4));
  if (!moved.length) return;
  const timer = setTimeout(() => {
    for (const [subject] of moved) if (resting.get(subject) === timer) resting.delete(subject);
    drawSteadily(draw);
  }, REST_MS);
  for (const [subject] of moved) resting.set(subject, timer);
  draw();
}
