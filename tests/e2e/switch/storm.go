// Usage: storm server|client COUNT. See test_switch.py.
package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"strconv"
	"sync"
	"syscall"
)

const server, client = "10.244.0.2:8080", "10.244.0.3"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func clientPort(ofServer, ofClient net.Addr) string {
	address := ofClient.(*net.TCPAddr)
	if ofServer.String() != server || address.IP.String() != client {
		panic(fmt.Sprint(ofServer, ofClient))
	}
	return strconv.Itoa(address.Port)
}

func serve(count int) {
	listener := must(net.Listen("tcp", ":8080"))
	fmt.Println("ready")
	for ; count > 0; count-- {
		conn := must(listener.Accept())
		must(io.WriteString(conn, clientPort(conn.LocalAddr(), conn.RemoteAddr())))
		conn.Close()
	}
}

func call(count int) {
	for ; count > 0; count-- {
		conn := must(net.Dial("tcp", server))
		if answer := string(must(io.ReadAll(conn))); answer != clientPort(conn.RemoteAddr(), conn.LocalAddr()) {
			panic(answer)
		}
		conn.Close()
	}
}

func main() {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGUSR1)
	fmt.Println("armed")
	count := must(strconv.Atoi(os.Args[2]))
	if os.Args[1] == "server" {
		serve(count)
		return
	}
	var callers sync.WaitGroup
	for i := 0; i < 4; i++ {
		callers.Add(1)
		go func() {
			defer callers.Done()
			call(count / 4)
		}()
	}
	callers.Wait()
}
