//go:build linux

// Package sshd serves one program over SSH. It has no shell, no forwarding and no file transfer.
package sshd

import (
	"crypto/ed25519"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/init/internal/reaper"
)

const (
	// User is the only name that can log in.
	User = "berth"

	loginTime = 30 * time.Second
	// maxStrangers bounds the connections that have not logged in. The oldest makes way for a new one, so that
	// idle ones cannot lock the operator out.
	maxStrangers = 64
	maxSessions  = 16 // on one connection
)

// Options describe a Server.
type Options struct {
	HostKey ssh.Signer
	// AuthorizedKeys are lines of authorized_keys. With none, nobody logs in.
	AuthorizedKeys []string
	// Program is run with a command's words as its arguments, and with Env.
	Program string
	Env     []string
	// Refuse returns an error for arguments that may not be run.
	Refuse func(args []string) error
	Reaper *reaper.Reaper
	Log    *slog.Logger
}

// A Server answers on one listener.
type Server struct {
	options  Options
	config   *ssh.ServerConfig
	listener net.Listener

	mu        sync.Mutex
	open      map[net.Conn]bool
	strangers []net.Conn
}

// HostKey returns the key that is kept in a file, and makes one if there is no file.
func HostKey(path string) (ssh.Signer, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		_, key, _ := ed25519.GenerateKey(nil) // the system's randomness does not fail
		var block *pem.Block
		if block, err = ssh.MarshalPrivateKey(key, ""); err == nil {
			text = pem.EncodeToMemory(block)
			err = renameio.WriteFile(path, text, 0o600)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("read or create the SSH host key: %w", err)
	}
	signer, err := ssh.ParsePrivateKey(text)
	if err != nil {
		return nil, fmt.Errorf("the SSH host key %s is damaged: %w", path, err)
	}
	return signer, nil
}

// Serve answers on the listener until Close.
func Serve(listener net.Listener, options Options) (*Server, error) {
	allowed := map[string]bool{}
	for i, line := range options.AuthorizedKeys {
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(line))
		if err != nil {
			return nil, fmt.Errorf("read authorized key %d: %w", i+1, err)
		}
		allowed[string(key.Marshal())] = true
	}
	secure := ssh.SupportedAlgorithms()
	config := &ssh.ServerConfig{
		Config:                  ssh.Config{KeyExchanges: secure.KeyExchanges, Ciphers: secure.Ciphers, MACs: secure.MACs},
		PublicKeyAuthAlgorithms: secure.PublicKeyAuths,
		ServerVersion:           "SSH-2.0-Berth",
		MaxAuthTries:            32, // an agent offers every key that it has
		PublicKeyCallback: func(conn ssh.ConnMetadata, key ssh.PublicKey) (*ssh.Permissions, error) {
			if conn.User() != User || !allowed[string(key.Marshal())] {
				return nil, errors.New("the key is not authorized")
			}
			return &ssh.Permissions{Extensions: map[string]string{"key": ssh.FingerprintSHA256(key)}}, nil
		},
		BannerCallback: func(conn ssh.ConnMetadata) string {
			if conn.User() != User {
				return "Log in as " + User + ", whatever name the key was listed under.\n"
			}
			return ""
		},
	}
	config.AddHostKey(options.HostKey)
	s := &Server{options: options, config: config, listener: listener, open: map[net.Conn]bool{}}
	go s.accept()
	return s, nil
}

func (s *Server) accept() {
	for {
		conn, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			s.options.Log.Warn("cannot accept an SSH connection", "error", err)
			time.Sleep(time.Second)
			continue
		}
		s.mu.Lock()
		s.open[conn] = true
		if s.strangers = append(s.strangers, conn); len(s.strangers) > maxStrangers {
			s.strangers[0].Close()
			s.strangers = s.strangers[1:]
		}
		s.mu.Unlock()
		go func() {
			s.serve(conn)
			conn.Close()
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.open, conn)
		}()
	}
}

func (s *Server) serve(raw net.Conn) {
	timer := time.AfterFunc(loginTime, func() { raw.Close() })
	conn, channels, requests, err := ssh.NewServerConn(raw, s.config)
	timer.Stop()
	s.mu.Lock()
	s.strangers = slices.DeleteFunc(s.strangers, func(other net.Conn) bool { return other == raw })
	s.mu.Unlock()
	if denied := new(ssh.ServerAuthError); errors.As(err, &denied) && len(denied.Errors) > 0 {
		s.options.Log.Info("an SSH login was refused", "from", raw.RemoteAddr())
	}
	if err != nil {
		return
	}
	log := s.options.Log.With("from", raw.RemoteAddr(), "key", conn.Permissions.Extensions["key"])
	go ssh.DiscardRequests(requests)
	slots := make(chan struct{}, maxSessions)
	for offer := range channels {
		if offer.ChannelType() != "session" {
			_ = offer.Reject(ssh.Prohibited, "Berth runs its own commands, and forwards nothing")
			continue
		}
		if len(slots) == cap(slots) {
			_ = offer.Reject(ssh.ResourceShortage, "too many commands on one connection")
			continue
		}
		channel, requests, err := offer.Accept()
		if err != nil {
			return
		}
		slots <- struct{}{}
		go func() {
			(&session{options: s.options, log: log, conn: conn, channel: channel}).serve(requests)
			<-slots
		}()
	}
}

// Close stops listening, and gives the clients some time to hang up before it does.
func (s *Server) Close(grace time.Duration) {
	s.listener.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	for start := time.Now(); len(s.open) > len(s.strangers) && time.Since(start) < grace; s.mu.Lock() {
		s.mu.Unlock()
		time.Sleep(20 * time.Millisecond)
	}
	for conn := range s.open {
		conn.Close()
	}
}
