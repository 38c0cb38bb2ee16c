//go:build linux

package network

import (
	"crypto/ed25519"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func TestListenersOverridesAndAnSSHGateway(t *testing.T) {
	t.Parallel()
	h, visitor := rig.NewHost(t), rig.NewHost(t)
	h.Cable("lan", lanAddress+"/24", visitor, "192.168.7.2/24")
	h.Serve("")
	_, private, _ := ed25519.GenerateKey(nil)
	key, err := ssh.NewSignerFromKey(private)
	rig.Check(t, err)
	apps := func(keys string) string {
		return `[{"name": "gateway", "kind": "Gateway"}, {"name": "ssh", "kind": "SshGateway", "ssh": {"gateway": "gateway", "authorizedKeys": [` + keys + `]}}]`
	}
	mustKubectl(h, "create", "-f", manifest(h, "local", fmt.Sprintf(`{apps: %s, listeners: [{name: watch, listen: ":7000", components: [relay]}],
		overrides: {relay: {loginsPerMinute: 1}, ssh: {size: {memoryMiB: 640}}}}`, apps(fmt.Sprintf("%q", ssh.MarshalAuthorizedKey(key.PublicKey()))))))
	status := await(h, "local", api.NetworkReady, "")
	if got := fmt.Sprint(status.Listeners); got != fmt.Sprintf("[{market 127.0.0.1:%d } {watch :7000 }]", status.Port) {
		t.Errorf("the listeners are %s", got)
	}
	export := status.Network.Relays[0] + "/xrpc/com.atproto.sync.getRepo?did=" + status.Apps[0].DID
	for i, want := range []int{http.StatusOK, http.StatusTooManyRequests} {
		if got, _, err := visitor.Get(lanAddress+":7000", status.Network.CABundle, export); got != want {
			t.Errorf("export %d answers %d, %v; want %d", i, got, err, want)
		}
		expect(h, status.Network, export, http.StatusOK)
	}
	if got, _, err := visitor.Get(lanAddress+":7000", status.Network.CABundle, status.BidderPDSURL+"/xrpc/_health"); err == nil {
		t.Errorf("a service that the listener does not list answers %d", got)
	}

	logIn := func() (*ssh.Client, error) {
		hostKey, _, _, _, err := ssh.ParseAuthorizedKey([]byte(mustKubectl(h, "get", "sshgateway/ssh", "-n", "local--gateway", "-o", "jsonpath={.status.listeners[0].hostKey}")))
		rig.Check(t, err)
		conn, err := h.Dial(t.Context(), "tcp", "127.0.0.1:2222")
		rig.Check(t, err)
		config := &ssh.ClientConfig{User: "ssh.alice.test", Auth: []ssh.AuthMethod{ssh.PublicKeys(key)}, HostKeyCallback: ssh.FixedHostKey(hostKey)}
		client, channels, requests, err := ssh.NewClientConn(conn, "", config)
		if err != nil {
			return nil, err
		}
		return ssh.NewClient(client, channels, requests), nil
	}
	client, err := logIn()
	rig.Check(t, err)
	session, err := client.NewSession()
	rig.Check(t, err)
	go func() { _ = session.Run("true") }() // the market has no bidder
	rig.Eventually(t, func() error {
		if got := mustKubectl(h, "get", "computecontracts", "-A", "-o", "jsonpath={.items[*].spec['requester','memory']}"); got != "gateway 640M" {
			return fmt.Errorf("the session's contract is %q", got)
		}
		return nil
	})
	rig.Check(t, client.Close())
	patch(h, "local", `{"apps": `+apps("")+`}`)
	await(h, "local", api.NetworkReady, "")
	if _, err := logIn(); err == nil || !strings.Contains(err.Error(), "unable to authenticate") {
		t.Errorf("a key that was taken off the list gives %v", err)
	}

	for _, bad := range [][3]string{
		{`{"overrides": {"relay": {"openCalls": 0}}}`, "each limit is from 1", `{"overrides": {"relay": null}}`},
		{`{"overrides": {"ssh": {"maxAccounts": -2}}}`, "maxAccounts", `{"overrides": null}`},
		{`{"listeners": [{"name": "x", "listen": ":7001", "components": ["nobody"]}]}`, "no service or app", `{"listeners": null}`},
		{`{"apps": ` + apps(`"no key"`) + `}`, "ssh.authorizedKeys[0]", `{"apps": ` + apps("") + `}`},
	} {
		patch(h, "local", bad[0])
		await(h, "local", api.NetworkFailed, bad[1])
		patch(h, "local", bad[2])
	}
	await(h, "local", api.NetworkReady, "")
	h.Berth("market", "down", "--wait")
	for _, address := range []string{":7000", ":2222"} {
		_ = h.Listen(address).Close()
	}
}
