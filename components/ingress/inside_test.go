package ingress

import (
	"bytes"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"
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
