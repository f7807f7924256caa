// The comments are explained in mark.h.
package main

import "runtime"

var marks int

//go:noinline
func mark() { marks++ }

// On the way down the stack is moved several times, and the goroutine gives way three times.
// calls: 5000 main.descend
// stack: 1 runtime.main main.main main.descend*1000
// stack: 1 runtime.main main.main main.descend*2000
// stack: 1 runtime.main main.main main.descend*3000
// stack: 1 runtime.main main.main main.descend*4000
// stack: 1 runtime.main main.main main.descend*5000
//
//go:noinline
func descend(depth int) int {
	if depth%2000 == 0 {
		runtime.Gosched()
	}
	if depth%1000 == 0 {
		mark()
	}
	if depth == 5000 {
		runtime.Gosched()
		return 0
	}
	return descend(depth+1) + 1
}

// Other goroutines still switch on other threads.
func init() { runtime.LockOSThread() }

func main() { descend(1) }
