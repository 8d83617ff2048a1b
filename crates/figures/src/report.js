const tip = document.getElementById("tip");
document.addEventListener("mousemove", (event) => {
  const text = event.target.dataset?.tip;
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24)) + "px";
  tip.style.top = Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4) + "px";
});

for (const explorer of document.querySelectorAll(".explorer")) {
  const slider = explorer.querySelector("input");
  const show = () => {
    explorer.querySelector("output").value = slider.value;
    for (const line of explorer.querySelectorAll("[data-accuracy]")) {
      const accuracy = Number(line.dataset.accuracy.split(" ")[slider.value]);
      line.classList.toggle("lit", accuracy >= Number(explorer.dataset.threshold));
      line.querySelector("span").textContent = Math.floor(100 * accuracy + 1e-9) + "%";
    }
  };
  slider.addEventListener("input", show);
  show();
}

// A head's weights are in hundredths: query by query, and for each the keys up to it.
const weightsOf = (head) => head.dataset.weights.split(" ").map((text) => Number(text) / 100);
const firstOf = (query) => (query * (query + 1)) / 2;
const rowOf = (weights, query) => weights.slice(firstOf(query), firstOf(query + 1));
const isSigned = (head) => "signed" in head.dataset;
// As in the figures, a signed weight is red if it is positive. Any other weight is blue.
const shade = (head, share) => `rgba(${isSigned(head) && share > 0 ? "178, 24, 43" : "8, 81, 156"}, ${Math.abs(share)})`;

// Signed weights have no fixed sum, so each is shaded by its share of its row's total size.
function sharesOf(head, row) {
  const total = isSigned(head) ? row.reduce((sum, weight) => sum + Math.abs(weight), 0) : 1;
  return row.map((weight) => weight / (total || 1));
}

function drawHead(head, length) {
  const canvas = head.querySelector("canvas");
  canvas.width = canvas.height = length;
  const pen = canvas.getContext("2d");
  const weights = weightsOf(head);
  for (let query = 0; query < length; query++) {
    sharesOf(head, rowOf(weights, query)).forEach((share, key) => {
      pen.fillStyle = shade(head, share);
      pen.fillRect(key, query, 1, 1);
    });
  }
}

function browse(prompt) {
  const tokens = [...prompt.querySelectorAll(".tokens span")];
  const heads = [...prompt.querySelectorAll("button")];
  let chosen = prompt.querySelector('[aria-pressed="true"]');
  let query = tokens.length - 1;
  const show = () => {
    const weights = rowOf(weightsOf(chosen), query);
    const shares = sharesOf(chosen, weights);
    tokens.forEach((token, key) => {
      token.style.background = shade(chosen, shares[key] ?? 0);
      token.style.color = Math.abs(shares[key]) > 0.55 ? "#fff" : key > query ? "#aaa" : "";
      token.classList.toggle("query", key === query);
    });
    const largest = [...weights.keys()].sort((a, b) => Math.abs(weights[b]) - Math.abs(weights[a])).slice(0, 4);
    const written = (weight) => (isSigned(chosen) ? weight.toPrecision(2) : weight.toFixed(2));
    const named = largest.filter((key) => weights[key]).map((key) => `${written(weights[key])} on ${tokens[key].textContent} (${key})`);
    prompt.querySelector("output").value = `Head ${chosen.textContent} at position ${query}: ${named.join(", ")}`;
    heads.forEach((head) => head.setAttribute("aria-pressed", head === chosen));
  };
  for (const head of heads) {
    drawHead(head, tokens.length);
    head.onclick = () => { chosen = head; show(); };
  }
  tokens.forEach((token, position) => {
    token.onmouseenter = token.onfocus = () => { query = position; show(); };
  });
  show();
}

for (const browser of document.querySelectorAll(".browser")) {
  const select = browser.querySelector("select");
  const prompts = [...browser.querySelectorAll(".prompt")];
  const show = () => {
    prompts.forEach((prompt, index) => { prompt.hidden = index !== select.selectedIndex; });
    browse(prompts[select.selectedIndex]);
  };
  select.addEventListener("change", show);
  show();
}
