const boxes = [...document.querySelectorAll("input[type=checkbox]")];
const pieces = JSON.parse(document.getElementById("command").dataset.pieces);

function showCommand() {
  const ticked = new Set(boxes.filter((box) => box.checked).map((box) => box.value));
  const kept = pieces.filter(([name]) => name === null || ticked.has(name));
  const words = ticked.size ? kept.map(([, text]) => text).join("").split(" ") : [];
  // A browser would otherwise break a line between a flag's hyphens and its name.
  const spans = words.map((word) => Object.assign(document.createElement("span"), { textContent: word }));
  document.querySelector("#command pre").replaceChildren(...spans.flatMap((span) => [" ", span]).slice(1));
  document.getElementById("ticked").textContent = ticked.size;
}

boxes.forEach((box) => box.addEventListener("change", showCommand));
showCommand();
