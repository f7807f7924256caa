// The comments are explained in mark.h. Stacks show only the functions of this file.
let marks = 0;
function mark() { marks++; }

function inlined(value) { return value + 1; }

function hot(value) { return inlined(value) + 1; }

function fail() { throw 0; }

// The optimised code has never caught anything, so the handler is left to the interpreter.
function catches(action) {
  try { action(1); } catch { }
}

// A string makes V8 replace the frame of `hot` with two interpreted ones.
// stack: 4 main run
function run() {
  for (const target of [inlined, hot, catches]) %PrepareFunctionForOptimization(target);
  for (const target of [mark, fail]) %NeverOptimizeFunction(target);
  hot(1);
  %OptimizeFunctionOnNextCall(hot);
  hot(2);
  mark();
  hot('three');
  mark();
  catches(Math.abs);
  catches(Math.sign);
  %OptimizeFunctionOnNextCall(catches);
  catches(fail);
  mark();
  catches(fail);
  mark();
}

// stack: 1 main
function main() {
  run();
  mark();
}

main();
console.log(`/tmp/perf-${process.pid}.map`);
