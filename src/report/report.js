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
