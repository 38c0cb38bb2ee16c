//go:build linux && vm

package market

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
)

// published returns a record from the bidder's PDS, as getRecord gives it.
func published(h *rig.Host, bidder api.MarketBidder, collection, key string) string {
	access, roots := bidder.Spec.Network, x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(access.CABundle))
	client := http.Client{Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, _ string) (net.Conn, error) {
			return h.Dial(ctx, network, access.Hosts[access.IngressHost])
		},
	}}
	response, err := client.Get(fmt.Sprintf("%s/xrpc/com.atproto.repo.getRecord?repo=%s&collection=%s&rkey=%s", bidder.Spec.Account.PDS, bidder.Status.DID, collection, key))
	rig.Check(h.T, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	rig.Check(h.T, err)
	return string(body)
}

// guestAddresses returns the address that the host routes to each guest's namespace. Inside, all guests have the same.
func guestAddresses(h *rig.Host, d *rig.Daemon) (addresses []netip.Addr) {
	files, err := fs.Glob(os.DirFS(h.State), "guests/*/guest.json")
	rig.Check(h.T, err)
	for _, file := range files {
		var record struct{ Subnet int }
		text, err := os.ReadFile(filepath.Join(h.State, file))
		rig.Check(h.T, errors.Join(err, json.Unmarshal(text, &record)))
		subnet, err := netns.Subnet(netip.MustParsePrefix(d.Status.Range), record.Subnet)
		rig.Check(h.T, err)
		addresses = append(addresses, subnet.Addr().Next().Next())
	}
	return addresses
}

// logInOtherWays uses the renter's own key, directly and through OpenSSH, and then a terminal.
func logInOtherWays(h *rig.Host, name, identity string, hostKeys []string) {
	command := rig.Binary() + " vm ssh " + name
	terminal := h.Command("script", "--quiet", "--return", "--command", command, "/dev/null")
	terminal.Stdin = strings.NewReader("tty; exit\n")
	for want, cmd := range map[string]*exec.Cmd{
		"root": h.Command(rig.Binary(), "vm", "ssh", name, "--identity", identity, "--", "whoami"),
		name: h.Command("ssh", "-F", "/dev/null", "-i", identity, "-o", "BatchMode=yes", "-o", "ProxyCommand="+command+" --proxy",
			"-o", "UserKnownHostsFile="+h.File(name+" "+strings.Join(hostKeys, "\n"+name+" ")+"\n"), "root@"+name, "hostname"),
		"/dev/pts/": terminal,
	} {
		if got := h.Output(cmd); !strings.Contains(got, want) {
			h.T.Errorf("%v printed %q, want %q", cmd.Args, got, want)
		}
	}
}

func TestVMIsRentedUsedAndReleased(t *testing.T) {
	h := rig.NewHost(t)
	d := h.Serve("")
	h.Berth("market", "up", "--wait")
	h.Berth("vm", "rent", "other", "--memory", "512M", "--wait=false")
	const secret = "it's \"quoted\" $(and) `so`\non"
	userData := h.File("\ufeff#cloud-config\r\nwrite_files:\r\n  - {path: /etc/motto, content: 'yes: no'}\r\n")
	identity := filepath.Join(t.TempDir(), "key")
	h.Output(h.Command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", identity))
	contract := h.Rent("web", "--user-data", userData, "--ssh-key", identity+".pub", "--secret", "/etc/my app/token="+h.File(secret)).Contract
	h.InGuest("web", "hostname; cat /etc/motto", "web\nyes: no")
	h.InGuest("web", `stat -c %a "/etc/my app/token"; cat "/etc/my app/token"`, "600\n"+secret)
	if result := h.Run(h.Command(rig.Binary(), "vm", "ssh", "web", "--", "exit 7")); result.Code != 7 || result.Stderr != "" {
		t.Errorf("a command's failure gave %+v", result)
	}

	logInOtherWays(h, "web", identity, contract.HostKeys)
	for _, guest := range h.AwaitMarket(rig.Market.Ready).Bidders[0].Status.Guests {
		if log := h.Berth("market", "logs", guest.ID[:8]); !strings.Contains(log, "SYSLINUX") {
			t.Errorf("the serial output of %s is %q", guest.Role, log)
		}
	}

	// The fence: a listener of this test's on the host, and the guests' namespaces.
	h.AwaitVM("other", func(s api.ComputeContractStatus) bool { return s.Phase == api.ContractHeld })
	h.AddAddress("lo", "192.168.77.1/32")
	h.Listen(":4711")
	probe := func(address string, port int) string {
		return fmt.Sprintf("timeout 5 bash -c '</dev/tcp/%s/%d' 2>/dev/null && echo open || echo shut;", address, port)
	}
	probes := probe("127.0.0.1", 22) + probe("192.168.77.1", 4711) + probe("link.berth.internal", 4711)
	for _, address := range guestAddresses(h, d) {
		probes += probe(address.String(), 22)
	}
	h.InGuest("web", probes, "open"+strings.Repeat("\nshut", 4))

	// A guest and its contract outlive a crash of the daemon.
	h.InGuest("web", "echo kept >/run/mark", "")
	d.Kill()
	h.Serve("")
	h.Berth("market", "up", "--wait")
	h.InGuest("web", "cat /run/mark", "kept")

	h.Berth("vm", "ssh", "other", "--", "systemd-run --on-active=15 poweroff -f")
	if end := h.AwaitVM("other", func(s api.ComputeContractStatus) bool { return s.Phase.Finished() }); end.Contract.Termination == nil || end.Contract.Termination.Reason != "guest_poweroff" {
		t.Errorf("a guest that powered off left %+v", end)
	}
	h.Berth("vm", "release", "web")
	bidder := h.AwaitMarket(rig.Market.Idle).Bidders[0]
	key, _ := market.EventKeys(market.TerminatedNSID, atproto.URI(contract.Receipt.URI))
	terminated := published(h, bidder, market.TerminatedNSID, key)
	if !strings.Contains(terminated, market.ReasonDeleted) {
		t.Errorf("vm.terminated is %s", terminated)
	}
	h.Berth("market", "verify-record", h.File(terminated), "--repo", bidder.Status.DID)
	if usage := bidder.Status.Usage; len(usage) != 1 || usage[0].VMSeconds == 0 {
		t.Errorf("the usage is %+v", usage)
	}
	entries, err := os.ReadDir(filepath.Join(h.State, "guests"))
	rig.Check(t, err)
	for _, entry := range entries {
		if entry.IsDir() {
			t.Errorf("guest %s is left", entry.Name())
		}
	}
	h.Berth("market", "down", "--wait")
}
