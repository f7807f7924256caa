// The comments are explained in mark.h.
package main

import "runtime"

var marks int

//go:noinline
func mark() { marks++ }

// stack: 2000 ... main.producer main.produce
// calls: 1 main.produce
//
//go:noinline
func produce(values chan int, turn chan bool) {
	for value := 0; value < 2000; value++ {
		mark()
		values <- value
		<-turn
	}
}

//go:noinline
func producer(values chan int, turn chan bool) {
	produce(values, turn)
	close(values)
}

// stack: 2000 runtime.main main.main main.consume
//
//go:noinline
func consume(values chan int, turn chan bool) {
	for range values {
		mark()
		runtime.Gosched()
		turn <- true
	}
}

func main() {
	values, turn := make(chan int), make(chan bool)
	go producer(values, turn)
	consume(values, turn)
}
