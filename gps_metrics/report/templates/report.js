// The page reads without this. It gives each mark's value and each node's edges, and adds buttons that save a figure.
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

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// A flow's line has an end, and perhaps a name. Each group has the strongest last.
function piecesOf(mark) {
  if (mark.tagName !== "line") return [mark];
  const fromLast = [...mark.parentNode.children].reverse().indexOf(mark);
  const groups = mark.ownerSVGElement.querySelectorAll(".ends_marks, .names_marks");
  return [mark, ...[...groups].flatMap((group) => group.children[group.children.length - 1 - fromLast] ?? [])];
}

// Gives the function that chooses a circuit's node by its number, or none by any other number.
// For each node, `lists` has headings, each with the numbers of some of the `edges`.
function addChoice(nodes, edges, lists, tools, noun) {
  const edgesOf = (number) => (lists[number] ?? []).flatMap(([, numbers]) => numbers.map((each) => edges[each]));
  const panel = add(tools, "div", { className: "chosen" });

  return function chooseNode(chosen) {
    const own = new Set(edgesOf(chosen));
    const lit = new Set([...own, ...nodes.filter((_, number) => edgesOf(number).some((edge) => own.has(edge)))]);
    for (const mark of [...nodes, ...edges]) {
      for (const piece of piecesOf(mark)) {
        piece.classList.toggle("lit", lit.has(mark));
        piece.classList.toggle("dimmed", lit.size > 0 && !lit.has(mark));
      }
    }
    panel.replaceChildren();
    panel.scrollTop = 0;
    if (!own.size) return;
    add(panel, "button", { textContent: `Show all ${noun}s`, onclick: () => chooseNode(-1) });
    for (const [heading, numbers] of lists[chosen]) {
      add(panel, "b", { textContent: heading });
      const list = add(panel, "ul", { className: "parts" });
      for (const each of numbers) add(list, "li", { textContent: edges[each].getAttribute("aria-label") });
    }
  };
}

function addReadout(svg, tools, { edges: listsOfEdges, noun }) {
  const nodes = [...svg.querySelectorAll("text[aria-label]")];
  // Edges are drawn from the weakest up, and are numbered from the strongest down.
  const lines = [...svg.querySelectorAll("line[aria-label]")].reverse();
  const marks = [...nodes, ...svg.querySelectorAll("path[aria-label]"), ...lines];
  // Outside a circuit a line is a mean's interval. It says what its mean does, so the keys skip it.
  const stops = listsOfEdges ? marks.length : marks.length - lines.length;
  if (!marks.length) return;
  const readout = add(tools, "output");
  const chooseNode = listsOfEdges ? addChoice(nodes, lines, JSON.parse(listsOfEdges), tools, noun) : () => {};
  let current = -1;

  function show(index) {
    if (index < 0) return;
    for (const piece of svg.querySelectorAll(".current")) piece.classList.remove("current");
    current = index;
    for (const piece of piecesOf(marks[current])) piece.classList.add("current");
    readout.textContent = marks[current].getAttribute("aria-label");
  }

  function choose(index) {
    show(index);
    // A chosen node stays lit while its own edges are read.
    if (!marks[index]?.matches("line.lit")) chooseNode(index);
    if (marks[index]?.matches(":not(line)")) bringIntoSight(marks[index]);
  }

  // The readout lies over the foot of the screen.
  function bringIntoSight(mark) {
    mark.scrollIntoView({ block: "nearest", inline: "nearest" });
    scrollBy(0, Math.max(0, mark.getBoundingClientRect().bottom + 8 - tools.getBoundingClientRect().top));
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

  svg.tabIndex = 0;
  // A finger that comes down or moves may be scrolling. Only a tap ends in a click.
  svg.addEventListener("click", (event) => choose(markAt(event)));
  svg.addEventListener("pointermove", (event) => event.pointerType === "touch" || show(markAt(event)));
  svg.addEventListener("focus", () => svg.matches(":focus-visible") && show(Math.max(current, 0)));
  svg.addEventListener("keydown", (event) => {
    if (event.key === "Enter") choose(current);
    if (event.key === "Escape") chooseNode(-1);
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    choose((current + STEPS[event.key] + stops) % stops);
  });
}

function addSaveButtons(svg, tools, name) {
  for (const [kind, convert] of [["png", asPng], ["svg", (url) => url]]) {
    const button = add(tools, "button", { textContent: `Save ${kind.toUpperCase()}` });
    button.onclick = async () => {
      const url = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
      save(await convert(url), `${name}.${kind}`);
    };
  }
}

for (const figure of document.querySelectorAll("figure")) {
  const svg = figure.querySelector("svg");
  const tools = add(figure, "div", { className: "tools readout" });
  svg.parentElement.after(tools);
  addReadout(svg, tools, figure.dataset);
  addSaveButtons(svg, add(figure, "div", { className: "tools" }), figure.dataset.name);
}
