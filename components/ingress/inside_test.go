package ingress

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/crypto/acme"
)

// SpendAll is for the tests outside the package.
func (b *Budget) SpendAll() {
	for range certificatesPerWeek {
		_, _ = b.spend(time.Now())
	}
}

func TestBudget(t *testing.T) {
	start := time.Now()
	for _, row := range []struct {
		issued, failed int
		after          time.Duration
		want           string
	}{
		{certificatesPerWeek - 1, failuresPerHour - 1, 0, ""},
		{certificatesPerWeek, 0, week - time.Second, "a week"},
		{certificatesPerWeek, 0, week, ""},
		{0, failuresPerHour, time.Minute, "have failed"},
		{0, failuresPerHour, time.Hour, ""},
	} {
		var b Budget
		for i := range row.failed + row.issued {
			if refund, _ := b.spend(start); i < row.failed {
				refund()
			}
		}
		if _, err := b.spend(start.Add(row.after)); (err == nil) != (row.want == "") || err != nil && !strings.Contains(err.Error(), row.want) {
			t.Errorf("%+v: got %v", row, err)
		}
	}
}

// Let's Encrypt allows 5 failed validations of a name in an hour, and 1,152 in a row less one for each day.
func TestBackoffStaysWithinTheAuthoritysLimits(t *testing.T) {
	start := time.Now()
	var orders []time.Time
	for f, now := (failures{}), start; now.Before(start.AddDate(10, 0, 0)); now = f.Until {
		// Failures of another kind must not shorten the pause after a validation.
		f, orders = f.after(io.EOF, false, now).after(io.EOF, true, now), append(orders, now)
		if n := len(orders); n > 5 && now.Sub(orders[n-6]) < time.Hour || n-int(now.Sub(start).Hours()/24) > 20 {
			t.Fatalf("order %d comes after %v", n, now.Sub(start))
		}
	}
	if pause := (failures{Others: 99}).after(io.EOF, false, start).Until.Sub(start); pause != time.Hour {
		t.Errorf("an authority that is away is tried after %v", pause)
	}
	limited := &acme.Error{ProblemType: "urn:ietf:params:acme:error:rateLimited", Header: http.Header{"Retry-After": {"36000"}}}
	if pause := (failures{}).after(fmt.Errorf("place the order: %w", limited), false, start).Until.Sub(start); pause != 10*time.Hour {
		t.Errorf("an authority that asks for 10 hours gets %v", pause)
	}
}

func TestAlertForACertificateFileThatRunsOut(t *testing.T) {
	now := time.Now()
	for left, want := range map[time.Duration]bool{week * 2: false, week: true, -week: true} {
		leaf := &x509.Certificate{NotBefore: now.Add(left - 13*week), NotAfter: now.Add(left)}
		f := &files{cert: "/web.pem", current: &tls.Certificate{Leaf: leaf}, log: slog.New(slog.DiscardHandler)}
		if alert := f.alert(); strings.Contains(alert, f.cert) != want {
			t.Errorf("with %v left the alert is %q", left, alert)
		}
	}
}

// A script is a connection that has said all that it will.
type script struct {
	net.Conn
	says  io.Reader
	heard bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)  { return s.says.Read(p) }
func (s *script) Write(p []byte) (int, error) { return s.heard.Write(p) }

func clientHello(name string, protocols ...string) []byte {
	server := &script{says: strings.NewReader("")}
	_ = tls.Client(server, &tls.Config{ServerName: name, NextProtos: protocols}).Handshake()
	return server.heard.Bytes()
}

func TestPeek(t *testing.T) {
	hello := clientHello("a.example.org")
	for _, row := range []struct {
		what  string
		says  []byte
		name  string
		fails bool
	}{
		{"a hello", hello, "a.example.org", false},
		{"one for an address", clientHello("192.0.2.1"), "", false},
		{"plain HTTP", []byte("GET / HTTP/1.1\r\n\r\n"), "", false},
		{"half a hello", hello[:len(hello)/2], "", true},
		{"a hello past the limit", clientHello("a.example.org", slices.Repeat([]string{strings.Repeat("x", 200)}, 200)...), "", true},
	} {
		name, _, err := peek(&script{says: iotest.OneByteReader(bytes.NewReader(row.says))})
		if name != row.name || (err != nil) != row.fails {
			t.Errorf("%s gives %q, %v", row.what, name, err)
		}
	}
}

func FuzzPeek(f *testing.F) {
	f.Add(clientHello("a.example.org"))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, says []byte) {
		client := &script{says: bytes.NewReader(says)}
		_, ahead, _ := peek(client)
		again, _ := io.ReadAll(&rewound{Conn: client, ahead: ahead})
		if !bytes.Equal(again, says) || len(ahead) > maxHello || client.heard.Len() > 0 {
			t.Errorf("of %d bytes, %d were read ahead and %d come again; %d were written", len(says), len(ahead), len(again), client.heard.Len())
		}
	})
}

func TestFullLobbyDropsTheOldest(t *testing.T) {
	var l lobby
	var clients []net.Conn
	for range maxWaiting + 1 {
		client, server := net.Pipe()
		clients = append(clients, client)
		defer l.enter(server)()
	}
	// A pipe that is closed takes no deadline.
	oldest, next := clients[0].SetDeadline(time.Time{}), clients[1].SetDeadline(time.Time{})
	if !errors.Is(oldest, io.ErrClosedPipe) || next != nil || l.waiting.Len() != maxWaiting {
		t.Errorf("the oldest has %v and the next %v, and %d wait", oldest, next, l.waiting.Len())
	}
}
