//go:build linux && vm

package gateway

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
	"github.com/berth/berth/tests/interop/peer"
)

const sshSettings = "ssh: {listen: '127.0.0.1:2222', memory: 512Mi}"

// openSSH is the real client, with one key. It takes only the host key that the gateway's status names.
type openSSH struct {
	*world
	key, knownHosts string
}

func (w *world) openSSH() openSSH {
	s := openSSH{world: w, key: filepath.Join(w.T.TempDir(), "key")}
	w.Output(w.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", s.key))
	s.knownHosts = w.File(fmt.Sprintf("[%s]:2222 %s\n", peer.Berth, s.await(api.GatewayReady).Listeners[0].HostKey))
	return s
}

func (s openSSH) await(phase api.GatewayPhase) api.GatewayStatus {
	s.T.Helper()
	admin(s.Host, "wait", "sshgateway/ssh", "--for=jsonpath={.status.phase}="+string(phase), "--timeout=4m")
	var g api.SshGateway
	rig.Check(s.T, json.Unmarshal([]byte(admin(s.Host, "get", "sshgateway", "ssh", "-o", "json")), &g))
	return g.Status
}

func (s openSSH) as(account peer.Account, variables, command string, flags ...string) *exec.Cmd {
	return s.Command("ssh", append(flags, "-F", "none", "-p", "2222", "-i", s.key, "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=yes",
		"-o", "UserKnownHostsFile="+s.knownHosts, "-o", "SetEnv=LC_TEST=1 "+variables, account.Handle+"@"+peer.Berth, command)...)
}

func (s openSSH) awaitGuests(count int) {
	s.T.Helper()
	s.AwaitMarket(func(m rig.Market) bool { return len(m.Bidders[0].Status.Guests) == count && (count > 0 || m.Idle()) })
}

// A tenant's own grant rents guests: for SSH, and then as a node.
func TestVMTenant(t *testing.T) {
	w := newWorld(rig.NewHost(t), "", "nodes: {hold: 10s}")
	w.ShowGuests()
	w.sell(sshSettings)
	s, b := w.openSSH(), w.signIn(w.alice)
	fetch(b, "POST", "/api/bidders", fields{"did": w.operator.DID, "vouched": true})

	t.Log("a key counts only if an admitted account that has signed in claims it")
	public, err := os.ReadFile(s.key + ".pub")
	rig.Check(t, err)
	w.Fails(s.as(w.alice, "", "true"), "does not list the key SHA256:", "Permission denied")
	w.Fails(s.as(peer.Account{Handle: "nobody.test"}, "", "true"), "was not found")
	for account, want := range map[*peer.Account]string{&w.bob: "sign in once", &w.carol: "has not admitted"} {
		const nsid = "com.publicdomainrelay.temp.badgeBlueKeys"
		record := fields{"$type": nsid, "keyId": string(public), "challenge": account.DID, "service": "requester_associate", "createdAt": "2026-01-01T00:00:00Z"}
		rig.Check(t, account.API.Post(t.Context(), "com.atproto.repo.createRecord", fields{"repo": account.DID, "collection": nsid, "record": record}, nil))
		w.Fails(s.as(*account, "", "true"), want, "Permission denied")
	}
	visit(b, "account", "You have no key")
	b.Fill("key", string(public))
	b.Press("Add key")
	b.Await("SHA256:")
	w.Fails(s.as(w.alice, "LC_SESSION=../x", "true"), "LC_SESSION is up to 63")

	t.Log("a command runs in a fresh guest, which is then released")
	once := s.as(w.alice, "", "whoami; wc -c; echo complaint >&2; exit 7")
	once.Stdin = bytes.NewReader(make([]byte, 5<<20))
	if got := w.Run(once); got.Code != 7 || got.Stdout != "root\n5242880\n" || !strings.HasSuffix(got.Stderr, "complaint\n") || !strings.HasPrefix(got.Stderr, "berth: ") {
		t.Fatalf("ssh gives %+v", got)
	}
	s.awaitGuests(0)

	checkSessions(s)

	t.Log("a Job that is run from the console rents a node, and its log stays text")
	visit(b, "", "You have no cluster yet")
	b.Fill("name", "demo")
	b.Press("Create")
	b.Await("demo\nReady")
	w.Berth("cluster", "load-image", "demo", w.ProbeImage(probe), "--owner", w.alice.DID)
	runJob(b, "hello", probe, "say\n"+markup)
	awaitStep(b, "Join")
	b.Await("Succeeded")
	b.Await("the probe says " + markup)
	b.Look("job")
	if rfp := admin(w.Host, "get", "computecontracts", "-A", "-o", "jsonpath={.items[*].status.contract.rfp.uri}"); !strings.HasPrefix(rfp, "at://"+w.alice.DID+"/") {
		t.Errorf("the node was requested with %s", rfp)
	}

	t.Log("the idle node is given back, and the log is still there")
	s.awaitGuests(0)
	b.Await("There is no node")
	b.Await("Its node has been given back")
	b.Await("the probe says " + markup)
	b.Look("job-kept")
}

func checkSessions(s openSSH) {
	t, alice := s.T, s.alice
	patch := func(spec string) {
		admin(s.Host, "patch", "sshgateway", "ssh", "--type=merge", "-p", `{"spec": `+spec+`}`)
	}

	t.Log("a restart adopts a named session, and releases a guest that had none")
	s.Output(s.as(alice, "LC_SESSION=work", "test ! -e /root/note && echo kept > /root/note"))
	leftover := s.as(alice, "", "sleep 600")
	s.Start(leftover)
	s.awaitGuests(2)
	s.Kill()
	_ = leftover.Wait() // its connection is cut
	s.Daemon = s.Serve(s.selling(sshSettings))
	s.ShowGuests()
	s.awaitGuests(1)
	rig.Eventually(t, func() error {
		if got := s.Run(s.as(alice, "LC_SESSION=work", "cat /root/note; tty", "-tt")); !strings.HasPrefix(got.Stdout, "kept\r\n/dev/pts/") {
			return fmt.Errorf("ssh gives %+v", got)
		}
		return nil
	})

	t.Log("a suspended gateway serves the sessions that exist")
	patch(`{"suspend": true}`)
	s.await(api.GatewaySuspended)
	s.Fails(s.as(alice, "LC_SESSION=other", "true"), "suspended")
	s.Output(s.as(alice, "LC_SESSION=work", "true"))

	t.Log("an idle session is released, and a kept one when the gateway goes")
	patch(`{"suspend": false}`)
	s.await(api.GatewayReady)
	s.Output(s.as(alice, "LC_SESSION=work LC_KEEP_VM=1", "true"))
	idle := s.as(alice, "LC_SESSION=other", "true")
	s.Start(idle)
	s.awaitGuests(2)
	rig.Check(t, idle.Process.Kill())
	_ = idle.Wait() // it was killed
	patch(`{"idleTimeout": "1s"}`)
	s.awaitGuests(1)
	if left := admin(s.Host, "get", "computecontracts", "-A", "-o", "jsonpath={.items[*].metadata.annotations}"); !strings.Contains(left, "ssh-keep") {
		t.Errorf("what is left is marked %s", left)
	}
	admin(s.Host, "delete", "sshgateway", "ssh", "--timeout=4m")
	s.awaitGuests(0)
}
