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
  if (mark.tagName === "line") return distanceFromLine(mark, pointer);
  const box = mark.getBoundingClientRect();
  return Math.hypot(box.x + box.width / 2 - pointer.clientX, box.y + box.height / 2 - pointer.clientY);
}

// The renderer moves each line to its start, so that it runs from (0, 0).
function distanceFromLine(line, pointer) {
  const { x, y } = new DOMPoint(pointer.clientX, pointer.clientY).matrixTransform(line.getScreenCTM().inverse());
  const [endX, endY] = [line.x2.baseVal.value, line.y2.baseVal.value];
  const along = Math.max(0, Math.min(1, (x * endX + y * endY) / (endX ** 2 + endY ** 2 || 1)));
  return Math.hypot(x - along * endX, y - along * endY);
}

// In a circuit, a node is a text such as "L9H9: ...", and an edge a line such as "L8H6->L9H9q: ...".
function nodesOf(mark) {
  const [name] = mark.getAttribute("aria-label").split(":");
  return name.split("->").map((end) => end.replace(/(?<=\d)[qkv]$|_in$/, ""));
}

function lightUp(marks, node) {
  const [name] = node ? nodesOf(node) : [];
  const edges = marks.filter((mark) => mark.tagName === "line" && nodesOf(mark).includes(name));
  const neighbours = new Set([name, ...edges.flatMap(nodesOf)]);
  for (const mark of marks) {
    const isLit = mark.tagName === "line" ? edges.includes(mark) : neighbours.has(nodesOf(mark)[0]);
    mark.classList.toggle("lit", Boolean(node) && isLit);
    mark.classList.toggle("dimmed", Boolean(node) && !isLit);
  }
}

function addReadout(svg, tools) {
  const nodes = [...svg.querySelectorAll("text[aria-label]")];
  // Edges are drawn from the weakest up, and the keys take the strongest first.
  const lines = [...svg.querySelectorAll("line[aria-label]")].reverse();
  const marks = [...nodes, ...svg.querySelectorAll("path[aria-label]"), ...lines];
  // Outside a circuit a line is a mean's interval. It says what its mean does, so the keys skip it.
  const stops = nodes.length ? marks.length : marks.length - lines.length;
  if (!marks.length) return;
  const readout = tools.appendChild(document.createElement("output"));
  let current = -1;

  function show(index) {
    marks[current]?.classList.remove("current");
    current = index;
    marks[current].classList.add("current");
    readout.textContent = marks[current].getAttribute("aria-label");
  }

  function choose(index) {
    show(index);
    if (nodes.length) lightUp(marks, nodes[index]);
  }

  // A name is under the pointer only on its letters, and edges run through it.
  function markAt(event) {
    const node = nodes.find((each) => {
      const box = each.getBoundingClientRect();
      return box.left - 3 <= event.clientX && event.clientX <= box.right + 3 && box.top - 3 <= event.clientY && event.clientY <= box.bottom + 3;
    });
    if (node) return marks.indexOf(node);
    // The mark that is seen there comes before one whose centre is nearer.
    if (event.target.matches("path[aria-label]:not([opacity='0'])")) return marks.indexOf(event.target);
    const distances = marks.map((mark) => (mark.matches(".dimmed") ? Infinity : distance(mark, event)));
    const nearest = distances.indexOf(Math.min(...distances));
    return distances[nearest] <= REACH || marks.includes(event.target) ? nearest : -1;
  }

  function point(event) {
    const index = markAt(event);
    if (index >= 0) show(index);
    // A chosen node stays lit while its own edges are read.
    const isOwnEdge = marks[index]?.matches("line.lit");
    if (event.type === "pointerdown" && nodes.length && !isOwnEdge) lightUp(marks, nodes[index]);
  }

  svg.tabIndex = 0;
  svg.addEventListener("pointerdown", point);
  svg.addEventListener("pointermove", point);
  svg.addEventListener("focus", () => show(Math.max(current, 0)));
  svg.addEventListener("keydown", (event) => {
    if (event.key === "Enter") choose(current);
    if (event.key === "Escape") lightUp(marks, undefined);
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    choose((current + STEPS[event.key] + stops) % stops);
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
  svg.parentElement.after(tools);
  figure.append(saving);
  addReadout(svg, tools);
  addSaveButtons(svg, saving, figure.dataset.name);
}
