package guestssh

import (
	"crypto/ed25519"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/crypto/ssh"
)

func newSigner(t *testing.T) ssh.Signer {
	_, private, _ := ed25519.GenerateKey(nil)
	signer, err := ssh.NewSignerFromKey(private)
	if err != nil {
		t.Fatal(err)
	}
	return signer
}

func TestOnlyAReportedHostKeyCounts(t *testing.T) {
	host, other := newSigner(t), newSigner(t)
	for _, reported := range [][]string{nil, {Line(other.PublicKey())}} {
		if err := Config("root", other, reported).HostKeyCallback("", nil, host.PublicKey()); !errors.Is(err, ErrHostKey) {
			t.Errorf("with %q reported, the check says %v", reported, err)
		}
	}
	if err := Config("root", other, []string{Line(other.PublicKey()), Line(host.PublicKey())}).HostKeyCallback("", nil, host.PublicKey()); err != nil {
		t.Error(err)
	}
}

// fading is a connection whose peer can fall silent.
type fading struct {
	ssh.Conn
	silent atomic.Bool
	closed chan struct{}
}

func (f *fading) SendRequest(string, bool, []byte) (bool, []byte, error) {
	if f.silent.Load() {
		<-f.closed
		return false, nil, io.EOF
	}
	return false, nil, nil
}

func (f *fading) Close() error {
	close(f.closed)
	return nil
}

func TestThreeMissedKeepalivesEndAConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, began := &fading{closed: make(chan struct{})}, time.Now()
		time.AfterFunc(10*time.Minute+time.Second, func() { conn.silent.Store(true) })
		KeepAlive(conn, 3)
		if lasted := time.Since(began); lasted != 11*time.Minute {
			t.Errorf("a peer that last answered after 10m was dropped after %s", lasted)
		}
	})
}
