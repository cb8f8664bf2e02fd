// The labelling page. Users' text goes in by textContent alone, and so stays text.
const { images, known, classes, table } = JSON.parse(document.getElementById("content").textContent);
const element = (id) => document.getElementById(id);
const made = (tag, properties) => Object.assign(document.createElement(tag), properties);
const search = element("search");

// Labels outlast a reload, or a closed tab.
const storeKey = (image) => `${location.pathname} ${image.path}`;
for (const image of images) image.label = localStorage.getItem(storeKey(image)) ?? "";
let current = Math.max(images.findIndex((image) => !image.label), 0);
let chosen = 0;

const allClasses = () => [...new Set([...classes, ...images.map((image) => image.label)])].filter(Boolean);

function choices() {
  const image = images[current], typed = search.value.trim(), lower = typed.toLowerCase();
  const ordered = new Set([image.label, ...image.guesses.map((i) => classes[i]), ...allClasses()]);
  const place = (name) => (name.toLowerCase() === lower ? -1 : name.toLowerCase().indexOf(lower));
  const names = [...ordered].filter((name) => name && name.toLowerCase().includes(lower));
  const found = names.sort((a, b) => place(a) - place(b)).slice(0, 9).map((name) => ({ name, text: name }));
  const isNew = typed && !names.some((name) => name.toLowerCase() === lower);
  return isNew ? [...found, { name: typed, text: `New class: ${typed}` }] : found;
}

function show() {
  const image = images[current];
  element("image").src = image.picture;
  element("path").textContent = image.path;
  element("sound").hidden = !image.sound;
  if (image.sound && element("sound").src !== image.sound) element("sound").src = image.sound;
  element("choices").replaceChildren(...choices().map(({ name, text }, i) =>
    made("li", { textContent: text, role: "option", ariaSelected: i === chosen, onclick: () => give(name) })));
  [...element("strip").children].forEach((figure, i) => {
    figure.className = i === current ? "current" : "";
    figure.lastChild.textContent = images[i].label;
  });
  element("count").textContent = `${images.filter((each) => each.label).length} of ${images.length} labelled`;
  search.focus({ preventScroll: true });
}

function goTo(index) {
  current = Math.min(Math.max(index, 0), images.length - 1);
  [search.value, chosen] = ["", 0];
  show();
}

function give(name) {
  localStorage.setItem(storeKey(images[current]), (images[current].label = name));
  goTo(current + Boolean(name));
}

function save() {
  // A name that a table's reader could take for several labels is written as a list of one.
  const isDivisible = (name) => /[ |;,[({]/.test(name);
  const cell = (text) => `"${(/^[=+\-@\t\r]/.test(text) ? "'" : "") + text.replaceAll('"', '""')}"`;
  const rows = [...known, ...images.filter((image) => image.label)].map(({ path, label, split, subfolder }) =>
    [path, isDivisible(label) ? JSON.stringify([label]) : label, split, subfolder].map(cell).join(","));
  const file = new Blob(["\ufeff", ["path,label,split,subfolder", ...rows, ""].join("\r\n")], { type: "text/csv" });
  made("a", { href: URL.createObjectURL(file), download: table }).click();
}

document.addEventListener("keydown", (event) => {
  const move = (step) => () => {
    chosen = Math.max(Math.min(chosen + step, choices().length - 1), 0);
    show();
  };
  const actions = { ArrowDown: move(1), ArrowUp: move(-1), Enter: () => choices().length && give(choices()[chosen].name) };
  if (!search.value) Object.assign(actions, { ArrowRight: () => goTo(current + 1), ArrowLeft: () => goTo(current - 1), Delete: () => give("") });
  if (event.ctrlKey || event.metaKey) actions.s = save;
  if (actions[event.key] && !event.isComposing && (event.target === search || event.key === "s")) {
    event.preventDefault();
    actions[event.key]();
  }
});
search.oninput = () => {
  chosen = 0;
  show();
};
element("save").onclick = save;
element("strip").append(...images.map((image, i) => {
  const figure = made("figure", { onclick: () => goTo(i) });
  figure.append(made("img", { src: image.picture, alt: "" }), made("figcaption"));
  return figure;
}));
show();
