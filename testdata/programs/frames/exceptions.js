// The comments are explained in mark.h. Stacks show only the functions of this file.
let marks = 0;
function mark() { marks++; }

function fail(levels) {
  if (levels == 1) throw levels;
  fail(levels - 1);
}

// stack: 200 main loop
function loop() {
  for (let round = 0; round < 200; round++) {
    try { fail(1 + round % 4); } catch { mark(); }
  }
}

// Only the second of five frames catches.
// stack: 200 main recurse*2
function recurse(depth) {
  if (depth == 5) throw depth;
  if (depth != 2) return recurse(depth + 1) + 1;
  for (let round = 0; round < 200; round++) {
    try { recurse(depth + 1); } catch { mark(); }
  }
}

// stack: 200 main cleanUp
function cleanUp() {
  try { fail(2); } finally { mark(); }
}

// The exception passes through built-in code, and through C++.
// stack: 400 main
function main() {
  loop();
  recurse(1);
  for (let round = 0; round < 200; round++) {
    try { [0].forEach(cleanUp); } catch { mark(); }
    try { JSON.parse('3', (_, levels) => fail(levels)); } catch { mark(); }
  }
}

main();
console.log(`/tmp/perf-${process.pid}.map`);
