// The page reads without this. It gives each mark's value, and adds buttons that save a figure.
const STEPS = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };
const REACH = 30; // pixels from a mark that still point at it, since a finger is wider than a dot

function save(href, name) {
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

async function asPng(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  const canvas = Object.assign(document.createElement("canvas"), { width: 4 * image.width, height: 4 * image.height });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

function distance(mark, pointer) {
  const box = mark.getBoundingClientRect();
  return Math.hypot(box.x + box.width / 2 - pointer.clientX, box.y + box.height / 2 - pointer.clientY);
}

function addReadout(svg, tools) {
  const marks = [...svg.querySelectorAll("path[aria-label]")];
  if (!marks.length) return;
  const readout = tools.appendChild(document.createElement("output"));
  let current = -1;

  function show(index) {
    marks[current]?.classList.remove("current");
    current = index;
    marks[current].classList.add("current");
    readout.textContent = marks[current].getAttribute("aria-label");
  }

  function point(event) {
    const distances = marks.map((mark) => distance(mark, event));
    const nearest = distances.indexOf(Math.min(...distances));
    if (distances[nearest] <= REACH || marks.includes(event.target)) show(nearest);
  }

  svg.tabIndex = 0;
  svg.addEventListener("pointerdown", point);
  svg.addEventListener("pointermove", point);
  svg.addEventListener("focus", () => show(Math.max(current, 0)));
  svg.addEventListener("keydown", (event) => {
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    show((current + STEPS[event.key] + marks.length) % marks.length);
  });
}

function addSaveButtons(svg, tools, name) {
  for (const [kind, convert] of [["png", asPng], ["svg", (url) => url]]) {
    const button = tools.appendChild(document.createElement("button"));
    button.textContent = `Save ${kind.toUpperCase()}`;
    button.onclick = async () => {
      const url = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
      save(await convert(url), `${name}.${kind}`);
    };
  }
}

for (const figure of document.querySelectorAll("figure")) {
  const svg = figure.querySelector("svg");
  const tools = Object.assign(document.createElement("div"), { className: "tools" });
  const saving = tools.cloneNode();
  svg.after(tools);
  figure.append(saving);
  addReadout(svg, tools);
  addSaveButtons(svg, saving, figure.dataset.name);
}
