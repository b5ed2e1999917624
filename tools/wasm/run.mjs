// node tools/wasm/run.mjs MODULE.wasm [CASES.jsonl...]: runs a model, then the cases eagerly and compiled.
import { readFileSync } from "node:fs";

const [path, ...files] = process.argv.slice(2);
const module = new WebAssembly.Module(readFileSync(path));

function check(title, input, call) {
  const { exports } = new WebAssembly.Instance(module);
  const buffer = (len) => {
    // The call may grow the memory, so it comes before the memory is read.
    const address = exports.gannet_buffer(len) >>> 0;
    return new Uint8Array(exports.memory.buffer, address, len);
  };
  buffer(input.length).set(input);
  try {
    if (!call(exports)) process.exitCode = 1;
  } catch (trap) {
    console.log(trap);
    process.exitCode = 1;
  }
  console.log(`${title}: ${new TextDecoder().decode(buffer(exports.gannet_buffer_len()))}`);
}

check("model", [], (exports) => exports.gannet_model());
if (files.length > 0) {
  const cases = Buffer.concat(files.map((file) => readFileSync(file)));
  check("cases", cases, (exports) => exports.gannet_cases(false));
  check("compiled cases", cases, (exports) => exports.gannet_cases(true));
}
