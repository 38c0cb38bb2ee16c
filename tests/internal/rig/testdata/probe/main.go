// Probe is the program in the tests' image. Its first argument says what it does.
package main

import (
	"archive/tar"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	if filepath.Base(os.Args[0]) == "tar" {
		untar(os.Args[len(os.Args)-1])
		return
	}
	switch args := os.Args[2:]; os.Args[1] {
	case "serve":
		serve()
	case "app":
		serveApp()
	case "job":
		// It looks a name up first, to show that DNS answers as soon as a pod runs.
		fmt.Println("the apiserver is", must(net.LookupHost("kubernetes.default")))
		for _, err := os.Stat("/done"); err != nil; _, err = os.Stat("/done") {
			time.Sleep(time.Second)
		}
	case "lines":
		writeLines(args[0], args[1])
	case "measure":
		measureDisk(args[0])
	case "capacity":
		printCapacity(args[0])
	case "zeros":
		must(os.Stdout.Write(make([]byte, must(strconv.Atoi(args[0])))))
	case "say":
		fmt.Println("the probe says", args[0])
	case "get":
		get(args[0])
	case "vault":
		readVault(args[0])
	case "gets":
		getMany(args[0])
	case "chroot":
		check(errors.Join(syscall.Chroot(args[0]), os.Chdir("/")))
		check(syscall.Exec(args[1], args[1:], os.Environ()))
	case "write":
		check(os.WriteFile(args[0], []byte(args[1]), 0o644))
	case "read":
		fmt.Print(string(must(os.ReadFile(args[0]))))
	}
}

// get prints a short answer, and the size and sha256 of a long one.
func get(url string) {
	request := must(http.NewRequest(http.MethodGet, url, nil))
	if token, err := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/token"); err == nil && request.URL.Scheme == "https" {
		request.Header.Set("Authorization", "Bearer "+string(token))
		check(os.Setenv("SSL_CERT_FILE", "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"))
	}
	transport := &http.Transport{DialContext: (&net.Dialer{Timeout: 8 * time.Second}).DialContext}
	body := must(io.ReadAll(must(transport.RoundTrip(request)).Body))
	if len(body) > 4096 {
		body = fmt.Appendf(nil, "%d %x", len(body), sha256.Sum256(body))
	}
	fmt.Print(string(body))
}

// readVault logs in to the cluster's vault as OpenBao's clients do, and prints the answer for a key.
func readVault(key string) {
	const vault, account = "https://kubernetes.default.svc/v1/", "/var/run/secrets/kubernetes.io/serviceaccount/"
	check(os.Setenv("SSL_CERT_FILE", account+"ca.crt"))
	login := fmt.Sprintf(`{"role": "app", "jwt": %q}`, must(os.ReadFile(account+"token")))
	var answer struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	check(json.NewDecoder(must(http.Post(vault+"auth/kubernetes/login", "application/json", strings.NewReader(login))).Body).Decode(&answer))
	request := must(http.NewRequest(http.MethodGet, vault+"secret/data/"+key, nil))
	request.Header.Set("X-Vault-Token", answer.Auth.Token)
	must(io.Copy(os.Stdout, must(http.DefaultClient.Do(request)).Body))
}

// getMany asks over so many connections at once that each backend of a Service gets one. It fails if none is answered.
func getMany(url string) {
	client := http.Client{Timeout: 2 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	var requests sync.WaitGroup
	var answered atomic.Bool
	for range 16 {
		requests.Go(func() {
			if response, err := client.Get(url); err == nil {
				answered.Store(true)
				fmt.Println(string(must(io.ReadAll(response.Body))))
			}
		})
	}
	if requests.Wait(); !answered.Load() {
		log.Fatal("no answer")
	}
}

// untar is as much of tar as `kubectl cp` needs to copy a file in.
func untar(dir string) {
	for files := tar.NewReader(os.Stdin); ; {
		header, err := files.Next()
		if err == io.EOF {
			return
		}
		check(err)
		check(os.WriteFile(filepath.Join(dir, header.Name), must(io.ReadAll(files)), 0o644))
	}
}

// serve is a web server and, with a certificate, an admission webhook and an aggregated API too.
func serve() {
	// A pod that is not root goes without.
	_, _ = os.MkdirAll("/usr/bin", 0o755), os.Symlink("/program", "/usr/bin/tar")
	http.HandleFunc("/{$}", func(w http.ResponseWriter, r *http.Request) {
		from, _, _ := net.SplitHostPort(r.RemoteAddr)
		fmt.Fprint(w, must(os.Hostname()), " hears ", from)
	})
	http.HandleFunc("/bytes/{count}", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, strings.Repeat("0123456789abcdef", must(strconv.Atoi(r.PathValue("count")))/16))
	})
	http.HandleFunc("/headers", func(w http.ResponseWriter, r *http.Request) {
		w.Header()["Set-Cookie"] = r.URL.Query()["cookie"]
		_ = r.Header.Write(w)
	})
	http.HandleFunc("/echo", func(w http.ResponseWriter, _ *http.Request) {
		conn, stream, err := http.NewResponseController(w).Hijack()
		check(err)
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = io.Copy(conn, stream)
	})
	http.HandleFunc("/admit", func(w http.ResponseWriter, r *http.Request) {
		var review struct{ Request struct{ UID string } }
		check(json.NewDecoder(r.Body).Decode(&review))
		fmt.Fprintf(w, `{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":%q,"allowed":false,"status":{"message":"the probe says no"}}}`, review.Request.UID)
	})
	http.HandleFunc("/apis/probe.test/v1", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"apiVersion":"v1","kind":"APIResourceList","groupVersion":"probe.test/v1","resources":[{"name":"echoes","kind":"Echo","verbs":[]}]}`)
	})
	if pair, err := tls.LoadX509KeyPair("/tls/pair.pem", "/tls/pair.pem"); err == nil {
		go func() {
			check(http.Serve(must(tls.Listen("tcp", ":8443", &tls.Config{Certificates: []tls.Certificate{pair}})), nil))
		}()
	}
	listener := must(net.Listen("tcp", ":8080"))
	go func() { check(http.Serve(listener, nil)) }()
	fmt.Println("serving")
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	<-stop
}
