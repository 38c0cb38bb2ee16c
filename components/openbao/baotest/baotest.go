//go:build linux

// Package baotest runs a real server for a test: OpenBao's, or Vault's, which has the same API.
package baotest

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	bao "github.com/openbao/openbao/api/v2"

	"github.com/berth/berth/netns"
)

// Address is where the server listens inside its namespace.
const Address = "http://127.0.0.1:8200"

// Server is unsealed, and has a KV version 2 mount named secret.
type Server struct {
	// Root is a client with every right.
	Root *bao.Client

	t         testing.TB
	unsealKey string
}

// Start runs a server in a namespace until the test ends.
func Start(t testing.TB, ns *netns.Namespace) *Server {
	t.Helper()
	s := &Server{t: t}
	program, err := exec.LookPath("bao")
	if err != nil {
		if program, err = exec.LookPath("vault"); err != nil {
			t.Fatal("neither bao nor vault is on the PATH: `make test` installs one")
		}
	}
	cmd := exec.Command(program, "server", "-config", s.file(`
		disable_mlock = true
		storage "inmem" {}
		listener "tcp" {
			address     = "127.0.0.1:8200"
			tls_disable = true
		}`))
	cmd.Env = []string{"HOME=" + t.TempDir()}
	s.must(ns.Do(cmd.Start))
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })

	dial := func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = ns.Do(func() error {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}
	s.Root, err = bao.NewClient(&bao.Config{Address: Address, HttpClient: &http.Client{Transport: &http.Transport{DialContext: dial}}})
	s.must(err)
	s.await(func() error {
		made, err := s.Root.Sys().Init(&bao.InitRequest{SecretShares: 1, SecretThreshold: 1})
		if err == nil {
			s.unsealKey = made.Keys[0]
			s.Root.SetToken(made.RootToken)
		}
		return err
	})
	s.Unseal()
	s.await(func() error { return s.Root.Sys().Mount("secret", &bao.MountInput{Type: "kv-v2"}) })
	s.await(func() error {
		_, err := s.Root.Logical().Read("secret/config")
		return err
	})
	s.must(s.Root.Sys().PutPolicy("berth", `
		path "secret/data/berth/*"     { capabilities = ["create", "read", "update"] }
		path "secret/metadata/berth/*" { capabilities = ["delete"] }`))
	return s
}

// Unseal undoes Root.Sys().Seal().
func (s *Server) Unseal() {
	s.t.Helper()
	_, err := s.Root.Sys().Unseal(s.unsealKey)
	s.must(err)
}

// TokenFile returns a file with a token that has only the documented policy, and ends after period unless it is renewed.
func (s *Server) TokenFile(period time.Duration) string {
	s.t.Helper()
	token, err := s.Root.Auth().Token().Create(&bao.TokenCreateRequest{Policies: []string{"berth"}, Period: period.String()})
	s.must(err)
	return s.file(token.Auth.ClientToken + "\r\n")
}

// Forward returns a URL outside the namespace that leads to the server.
func (s *Server) Forward() string {
	target, _ := url.Parse(Address) // it is a constant
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = s.Root.CloneConfig().HttpClient.Transport
	outside := httptest.NewServer(proxy)
	s.t.Cleanup(outside.Close)
	return outside.URL
}

func (s *Server) file(content string) string {
	path := filepath.Join(s.t.TempDir(), "file.hcl")
	s.must(os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (s *Server) await(try func() error) {
	s.t.Helper()
	err := try()
	for deadline := time.Now().Add(3 * time.Minute); err != nil && time.Now().Before(deadline); err = try() {
		time.Sleep(100 * time.Millisecond)
	}
	s.must(err)
}

func (s *Server) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}
