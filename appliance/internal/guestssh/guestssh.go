// Package guestssh logs in to a rented guest, and notices when an SSH peer has gone. It builds everywhere.
package guestssh

import (
	"errors"
	"net"
	"slices"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
)

const (
	// StartTimeout is how long a guest's sshd may take to answer. A guest reports its keys before sshd has started.
	StartTimeout = 90 * time.Second
	// KeepAliveInterval is the time between two keepalives.
	KeepAliveInterval = 15 * time.Second
)

// ErrHostKey refuses a login.
var ErrHostKey = errors.New("the guest's host key is none of those that its bidder reported: someone else may be answering")

// Line returns a key as its type and its base64.
func Line(key ssh.PublicKey) string { return strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key))) }

// Config accepts the host keys that the bidder reported, and no other.
func Config(user string, signer ssh.Signer, reported []string) *ssh.ClientConfig {
	return &ssh.ClientConfig{
		User: user, Auth: []ssh.AuthMethod{ssh.PublicKeys(signer)}, HostKeyAlgorithms: []string{ssh.KeyAlgoED25519},
		HostKeyCallback: func(_ string, _ net.Addr, key ssh.PublicKey) error {
			if !slices.Contains(reported, Line(key)) {
				return ErrHostKey
			}
			return nil
		},
	}
}

// Login shakes hands over a stream, which it closes if that fails.
func Login(stream net.Conn, config *ssh.ClientConfig) (*ssh.Client, error) {
	defer time.AfterFunc(StartTimeout, func() { _ = stream.Close() }).Stop()
	conn, channels, requests, err := ssh.NewClientConn(stream, "guest", config)
	if err != nil {
		return nil, err
	}
	return ssh.NewClient(conn, channels, requests), nil
}

// KeepAlive closes a connection once its peer has missed some keepalives. A machine that lost its power says no goodbye.
func KeepAlive(conn ssh.Conn, misses int) {
	limit := time.Duration(misses+1) * KeepAliveInterval
	silence := time.AfterFunc(limit, func() { _ = conn.Close() })
	defer silence.Stop()
	for range time.Tick(KeepAliveInterval) {
		if _, _, err := conn.SendRequest("keepalive@openssh.com", true, nil); err != nil {
			return
		}
		silence.Reset(limit)
	}
}
