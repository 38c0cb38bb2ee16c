package main

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"time"
)

// serveApp adds the routes of a small shop, which keeps a count in Redis. It also answers UDP, and HTTP/2 without TLS.
func serveApp() {
	http.HandleFunc("/count", func(w http.ResponseWriter, r *http.Request) {
		step := map[string]int{http.MethodPost: 1}[r.Method]
		redis, err := net.DialTimeout("tcp", "redis:6379", 5*time.Second)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		defer redis.Close()
		fmt.Fprintf(redis, "INCRBY count %d\r\n", step)
		answer, _ := bufio.NewReader(redis).ReadString('\n')
		fmt.Fprintf(w, "count %s, secret %s\n", strings.Trim(answer, ":\r\n"), os.Getenv("SECRET"))
	})
	http.HandleFunc("/work", func(http.ResponseWriter, *http.Request) {
		for began := time.Now(); time.Since(began) < 50*time.Millisecond; {
		}
	})
	go func() {
		server := &http.Server{Addr: ":9090", Protocols: new(http.Protocols), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Trailer", "Grpc-Status")
			fmt.Fprintln(w, "the pod speaks", r.Proto)
			// Without this it would have a length, after which curl reads no trailer.
			check(http.NewResponseController(w).Flush())
			w.Header().Set("Grpc-Status", "0")
		})}
		server.Protocols.SetUnencryptedHTTP2(true)
		check(server.ListenAndServe())
	}()
	go func() {
		socket, packet := must(net.ListenPacket("udp", ":7777")), make([]byte, 2048)
		for {
			size, from, err := socket.ReadFrom(packet)
			check(err)
			must(socket.WriteTo(append([]byte("echo "), packet[:size]...), from))
		}
	}()
	serve()
}
