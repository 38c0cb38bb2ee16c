//go:build linux

package sshd

import (
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kballard/go-shellquote"
	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/init/internal/reaper"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newKey(t *testing.T) ssh.Signer { return must(HostKey(filepath.Join(t.TempDir(), "key"))) }

// serve offers /usr/bin/env, which runs its arguments, and returns a function that logs in.
func serve(t *testing.T, keys ...ssh.Signer) (address string, dial func(user string, key ssh.Signer) (*ssh.Client, error)) {
	options := Options{
		HostKey: newKey(t), Program: "/usr/bin/env", Reaper: reaper.New(), Log: slog.New(slog.DiscardHandler),
		Refuse: func(args []string) error {
			if args[0] == "serve" {
				return errors.New("not here")
			}
			return nil
		},
	}
	t.Cleanup(options.Reaper.Close)
	for _, key := range keys {
		options.AuthorizedKeys = append(options.AuthorizedKeys, string(ssh.MarshalAuthorizedKey(key.PublicKey())))
	}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	server := must(Serve(listener, options))
	t.Cleanup(func() { server.Close(0) })
	return listener.Addr().String(), func(user string, key ssh.Signer) (*ssh.Client, error) {
		return ssh.Dial("tcp", listener.Addr().String(), &ssh.ClientConfig{
			User: user, Auth: []ssh.AuthMethod{ssh.PublicKeys(key), ssh.Password("")}, HostKeyCallback: ssh.FixedHostKey(options.HostKey.PublicKey()),
		})
	}
}

func TestCommands(t *testing.T) {
	key := newKey(t)
	_, dial := serve(t, key)
	client := must(dial(User, key))
	large := strings.Repeat("\x00\r\n\xff", 1<<20)
	for _, c := range []struct {
		command, stdin, stdout, stderr string
		code                           int
	}{
		{command: `sh -c 'cat; echo wrong >&2; exit 42'`, stdin: large, stdout: large, stderr: "wrong", code: 42},
		{command: `berth printf %s, "a b" $HOME '*' ; id`, stdout: "a b,$HOME,*,;,id,"},
		{command: `sh -c 'kill -9 $$'`, code: 137},
		{command: `sh -c 'set -- $SSH_CONNECTION; echo $3 $LD_PRELOAD'`, stdout: "127.0.0.1\n"},
		{command: `echo "open`, stderr: "cannot read the command", code: refusedCode},
		{command: "serve", stderr: "not here", code: refusedCode},
		{command: " ", stderr: "no shell", code: refusedCode},
	} {
		session := must(client.NewSession())
		if session.Setenv("LD_PRELOAD", "x") == nil {
			t.Error("a client set a variable")
		}
		var stdout, stderr strings.Builder
		session.Stdin, session.Stdout, session.Stderr = strings.NewReader(c.stdin), &stdout, &stderr
		code, err := 0, session.Run(c.command)
		if exit, ok := errors.AsType[*ssh.ExitError](err); ok {
			code, err = exit.ExitStatus(), nil
		}
		if err != nil || code != c.code || stdout.String() != c.stdout || !strings.Contains(stderr.String(), c.stderr) {
			t.Errorf("%s: got code %d, %.80q and %q (%v)", c.command, code, stdout.String(), stderr.String(), err)
		}
	}

	session := must(client.NewSession())
	if err := session.RequestPty("xterm", 30, 100, nil); err != nil {
		t.Fatal(err)
	}
	if got := string(must(session.Output("stty size"))); got != "30 100\r\n" {
		t.Errorf("the terminal's size is %q", got)
	}
}

func TestRefusals(t *testing.T) {
	key := newKey(t)
	address, dial := serve(t, key)
	_, dialKeyless := serve(t)
	_, otherKey := dial(User, newKey(t))
	_, otherUser := dial("root", key)
	_, noKeys := dialKeyless(User, key)
	client := must(dial(User, key))
	_, forward := client.Dial("tcp", address)
	_, listen := client.Listen("tcp", "127.0.0.1:0")
	for what, err := range map[string]error{
		"another key": otherKey, "another user": otherUser, "a server without keys": noKeys,
		"forwarding": forward, "listening": listen, "sftp": must(client.NewSession()).RequestSubsystem("sftp"),
	} {
		if err == nil {
			t.Error(what, "was allowed")
		}
	}
}

func TestIdleConnectionsLockNobodyOut(t *testing.T) {
	key := newKey(t)
	address, dial := serve(t, key)
	before := must(dial(User, key))
	// A command shows that the server is done with the login.
	must(must(before.NewSession()).Output("true"))
	for range 2 * maxStrangers {
		defer must(net.Dial("tcp", address)).Close()
	}
	for _, client := range []*ssh.Client{must(dial(User, key)), before} {
		if err := must(client.NewSession()).Run("true"); err != nil {
			t.Error(err)
		}
	}
}

func TestHostKeyIsKept(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	if first, second := must(HostKey(path)), must(HostKey(path)); !slices.Equal(first.PublicKey().Marshal(), second.PublicKey().Marshal()) {
		t.Error("the key changed")
	}
	if err := os.WriteFile(path, []byte("torn"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := HostKey(path); err == nil || string(must(os.ReadFile(path))) != "torn" {
		t.Errorf("a damaged key was replaced or accepted: %v", err)
	}
}

func FuzzQuotedWordsStayWhole(f *testing.F) {
	f.Add("a b", `$(id) "it's" \`)
	f.Fuzz(func(t *testing.T, first, second string) {
		want := []string{"cluster", strings.ToValidUTF8(first, "?"), strings.ToValidUTF8(second, "?")}
		if got, err := arguments(shellquote.Join(want...)); err != nil || !slices.Equal(got, want) {
			t.Errorf("got %q (%v), want %q", got, err, want)
		}
	})
}
