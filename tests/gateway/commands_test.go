//go:build linux

package gateway

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/chromedp/chromedp"

	"github.com/berth/berth/tests/internal/browser"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

// A terminal is a tenant's or a CI job's: it has a home of its own, and knows of no daemon.
type terminal struct {
	*rig.Host
	home, token string
}

func (t terminal) command(args ...string) *exec.Cmd {
	cmd := t.Command(rig.Binary(), args...)
	cmd.Env = append(cmd.Env, "BERTH_STATE_DIR=", "HOME="+t.home, "BERTH_TOKEN="+t.token)
	return cmd
}

func (t terminal) berth(args ...string) string {
	t.T.Helper()
	return t.Output(t.command(args...))
}

func (t terminal) shows(words string, args ...string) {
	t.T.Helper()
	if got := t.berth(args...); !strings.Contains(got, words) {
		t.T.Errorf("%v lacks %q:\n%s", args, words, got)
	}
}

func (t terminal) fails(words string, args ...string) {
	t.T.Helper()
	t.Fails(t.command(args...), words)
}

// login returns a terminal that an account has let in from a browser, which was not signed in before.
func (w *world) login(b *browser.Browser, account peer.Account) terminal {
	t := terminal{Host: w.Host, home: w.T.TempDir()}
	t.fails("like https://", "login", account.Handle, "--gateway", "http://"+peer.Berth)
	t.fails("was not found", "login", "nobody.test", "--gateway", origin)
	cmd := t.command("login", "@"+strings.ToUpper(account.Handle), "--gateway", peer.Berth+"/#/account")
	steps, err := cmd.StderrPipe()
	rig.Check(w.T, err)
	w.Start(cmd)
	w.T.Cleanup(func() { _ = cmd.Process.Kill() })
	line, err := bufio.NewReader(steps).ReadString('\n')
	rig.Check(w.T, err)
	words := strings.Fields(line)
	b.Do(chromedp.Navigate(words[1]))
	b.Press("Continue")
	approve(b, account)
	b.Await("Sign in a command line")
	b.Enter("AAAA-AAAA")
	b.Await("This account has no pending login with that code")
	b.Look("login")
	b.Fill("code", strings.ToLower(words[len(words)-1]))
	b.Enter("")
	b.Await("Your command line is signed in")
	rig.Check(w.T, cmd.Wait())
	if saved, err := os.Stat(filepath.Join(t.home, ".config", "berth", "login.json")); err != nil || saved.Mode() != 0o600 {
		w.T.Fatalf("the login is saved as %v: %v", saved, err)
	}
	return t
}

// checkCommands is for an account that has a cluster demo.
func checkCommands(w *world, own terminal) {
	w.T.Log("the cluster commands act at the gateway")
	own.shows("demo   Ready", "cluster", "list")
	own.shows(`"running": true`, "cluster", "get", "demo", "-o", "json")
	own.fails("already exists", "cluster", "create", "demo")
	own.fails("not found", "cluster", "kubeconfig", "dmeo")
	own.fails("does not offer `berth cluster logs`", "cluster", "logs", "demo")
	own.fails("does not offer --sleep-after", "cluster", "create", "other", "--sleep-after", "1m")
	own.fails("only your own identity", "cluster", "revoke-owner", w.bob.DID)
	own.shows(w.alice.DID, "cluster", "list", "--state-dir", w.State)

	w.T.Log("a token manages its own clusters, within its quota, until it is revoked")
	ci := terminal{w.Host, w.T.TempDir(), own.berth("token", "create", "nightly", "--max-clusters", "1", "--ttl", "1h")}
	ci.shows("Ready at https://", "cluster", "create", "pr-1", "--delete-after", "1h", "--wait")
	ci.fails("may have 1 clusters", "cluster", "create", "pr-2")
	ci.fails("not found", "cluster", "delete", "demo")
	ci.fails("manages only its own clusters", "token", "create")
	c := &rig.Cluster{Host: w.Host, Kubeconfig: w.File(ci.berth("cluster", "kubeconfig", "pr-1"))}
	c.Kubectl("get", "namespaces")
	serial := strings.Fields(strings.Split(ci.berth("cluster", "credentials", "pr-1"), "\n")[1])[0]
	ci.berth("cluster", "revoke", "pr-1", serial)
	ci.shows("revoked", "cluster", "credentials", "pr-1")
	ci.shows("is scaled", "cluster", "scale", "pr-1", "--min-nodes", "0")
	ci.shows("is stopped", "cluster", "stop", "pr-1", "--wait")
	ci.fails("start it first", "cluster", "kubeconfig", "pr-1")
	ci.shows("Ready at https://", "cluster", "start", "pr-1", "--wait")
	c.Kubeconfig = w.File(ci.berth("cluster", "kubeconfig", "pr-1", "--ttl", "0"))
	before, _, _ := strings.Cut(own.berth("token", "list"), "nightly")
	own.berth("token", "revoke", strings.TrimSpace(before[strings.LastIndex(before, "\n"):]))
	ci.fails("was revoked", "cluster", "list")
	w.Fails(c.KubectlCommand("get", "--raw", "/version"), "revoked")
	own.shows("is deleted", "cluster", "delete", "pr-1", "--wait")
	own.berth("cluster", "delete", "pr-1", "--ignore-not-found")

	w.T.Log("the operator has tokens too")
	ci.token = w.Berth("token", "create", "own")
	if got := ci.berth("cluster", "list"); strings.Contains(got, "demo") {
		w.T.Errorf("the operator's token sees\n%s", got)
	}
	w.Berth("token", "revoke", strings.Fields(strings.Split(w.Berth("token", "list"), "\n")[1])[0])
	ci.fails("was revoked", "cluster", "list")
	ci.token = ci.token[:40]
	ci.fails("BERTH_TOKEN: this is not a whole token", "cluster", "list")
}
