// Prints the memory limit and the GOMAXPROCS that the usual libraries take from the cgroup.
package main

import (
	"fmt"
	"runtime"

	"github.com/KimMachineGun/automemlimit/memlimit"
	_ "go.uber.org/automaxprocs"
)

func main() {
	limit, err := memlimit.FromCgroup()
	if err != nil {
		panic(err)
	}
	fmt.Println(limit, runtime.GOMAXPROCS(0))
}
