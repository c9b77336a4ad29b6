// The images that go with the next message: chosen, pasted or dropped.

let attached = []; // each has a name and a data URL
let imageLimits = {}; // by model, for those that take images

const maxImages = (model = byId("model").value) => (Object.hasOwn(imageLimits, model) ? imageLimits[model] : 0);
const imageNode = ({ name, url }) => Object.assign(element("img"), { src: url, alt: name, draggable: false });

function offerImages(limits = imageLimits) {
  imageLimits = limits;
  byId("attach").hidden = !maxImages();
}

function setAttached(images) {
  attached = images;
  const buttons = images.map((image) => {
    const button = Object.assign(element("button", "plain", imageNode(image)), { type: "button" });
    button.ariaLabel = button.title = `Remove ${image.name}`;
    button.addEventListener("click", () => {
      setAttached(attached.filter((other) => other !== image));
      byId("prompt").focus();
    });
    return button;
  });
  byId("attached").replaceChildren(...buttons);
  byId("attached").hidden = !images.length;
}

function readImage(file) {
  return new Promise((resolve, reject) => {
    if (file.type && !file.type.startsWith("image/")) throw new Error(`${file.name} is not an image.`);
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

async function attach(files) {
  try {
    if (!maxImages()) throw new Error("This model takes no images.");
    if (attached.length + files.length > maxImages()) {
      throw new Error(`This model takes at most ${maxImages()} images.`);
    }
    const images = await Promise.all(files.map(readImage));
    setAttached([...attached, ...images]);
    showProblem("");
  } catch (error) {
    showProblem(error.message);
  }
}

function userMessage(text, images) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? parts.concat(text ? { type: "text", text } : []) : text };
}

byId("model").addEventListener("change", () => offerImages());
byId("attach").addEventListener("click", () => byId("image-files").click());

byId("image-files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // or the same file could not be chosen again
});

byId("prompt").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // An office program puts a picture of the copied text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});

// Anywhere, since the browser would otherwise open the file in the conversation's place.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (name === "drop") attach([...event.dataTransfer.files]);
  });
}
