//go:build linux && vm

package qemu

import (
	"cmp"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/crypto/ssh"

	"github.com/berth/berth/netns"
)

// withGuestImage uses the image that `make guest` installed, and the accelerator that a daemon would choose.
func withGuestImage(t testing.TB) *site {
	s := newSite(t)
	s.Cache, s.Settings.Accelerator = cmp.Or(os.Getenv("BERTH_CACHE_DIR"), "/var/cache/berth"), ""
	return s
}

func reported(s Status) bool { return s.Address != "" && s.HostKeys != nil }

// The user data has the keys that a merge of cloud-configs would get wrong, and CRLF line ends.
const userData = `#cloud-config
ssh_authorized_keys: [%q]
bootcmd: [[sh, -c, 'test -x /usr/local/bin/guest-login.sh && echo bootcmd >>/root/ran']]
write_files:
  - {path: /root/ran, append: true, content: "write_files\n"}
runcmd:
  - echo runcmd >>/root/ran
  - echo iroh://ticket >/run/guest-fqdn
`

// nodeModules are what containerd, kube-proxy and the pod network have the kernel load.
const nodeModules = "overlay tun veth nf_conntrack_netlink nfnetlink_queue nft_{chain_nat,ct,fib_inet,masq,nat,numgen,queue,reject_inet}"

func TestVMFromBootToPoweroff(t *testing.T) {
	const hostAddress = "192.0.2.1"
	loopback, err := netlink.LinkByName("lo")
	must(t, err)
	address, err := netlink.ParseAddr(hostAddress + "/32")
	must(t, err)
	must(t, netlink.AddrReplace(loopback, address))
	hello := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") })
	serve := func() netip.AddrPort {
		listener, err := net.Listen("tcp", hostAddress+":0")
		must(t, err)
		t.Cleanup(func() { listener.Close() })
		go http.Serve(listener, hello) //nolint:errcheck // it returns only when it is closed
		return netip.MustParseAddrPort(listener.Addr().String())
	}
	open, shut, market := serve(), serve(), httptest.NewTLSServer(hello)
	defer market.Close()
	front := netip.MustParseAddrPort(market.Listener.Addr().String())

	_, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	key, err := ssh.NewSignerFromKey(private)
	must(t, err)

	s := withGuestImage(t)
	// httptest's certificate is for this name.
	s.Settings.Network = Network{Openings: []netip.AddrPort{open, front}, Hosts: map[string]netip.Addr{"example.com": front.Addr()}}
	s.crash(t, Spec{
		ID: "rented", Hostname: "My Role: 1", CPUs: 2, Memory: MinMemory, Disk: 50 << 30,
		UserData: []byte(strings.ReplaceAll(fmt.Sprintf(userData, strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key.PublicKey())))), "\n", "\r\n")),
		Files:    []File{{Path: AcceptPath, Mode: 0o600, Content: []byte(`{"accept": true}`)}},
		CA:       pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: market.Certificate().Raw}),
	})
	d := s.open(t)
	status := d.await(t, "rented", reported)
	t.Logf("reported after %s", time.Since(status.StartedAt).Round(time.Second))
	if status.Address != "iroh://ticket" {
		t.Errorf("the address is %q", status.Address)
	}

	program, err := os.ReadFile(d.options.Program)
	must(t, err)
	run, err := login(d, status, key)
	must(t, err)
	for _, check := range []struct{ command, want string }{
		{"cat /root/ran", "bootcmd\nwrite_files\nruncmd"},
		{"hostname; nproc", "my-role-1\n2"},
		{"stat -c %a " + AcceptPath + "; jq .accept " + AcceptPath, "600\ntrue"},
		{"guest-login.sh token 'api://ATProto?actx=did:plc:a&b c'", "rented for api://ATProto?actx=did:plc:a&b c"},
		{"runuser -u debian guest-login.sh token x", "guest-login.sh: only root gets tokens; run it with sudo"},
		{"runuser -u debian ls /run/berth-seed/disk 2>/dev/null; echo $?", "2"},
		{"runuser -u debian -- env " + roleVariable + "=crash /usr/local/bin/berth </dev/null", "EOF"},
		{"stat -c %a /etc/berth/berth.sha256; cat /etc/berth/berth.sha256", fmt.Sprintf("644\n%x", sha256.Sum256(program))},
		{"modprobe --all " + nodeModules + "; echo $?", "0"},
		{"mkdir /run/berth-node; ln -s /usr/lib/berth/node/runtime-1 /run/berth-node/runtime; /run/berth-node/runtime/bin/nft add table inet t; echo $?", "0"},
		{"cd /usr/lib/berth/node/kubernetes-*; (./kubelet --version; ./kube-proxy --version) | cut -c -13; find . -perm 755 -type f", "Kubernetes v1\nKubernetes v1\n./kubernetes"},
		{"curl -sS " + open.String(), "hello"},
		{"curl -s " + shut.String() + "; echo $?", "7"},
		{fmt.Sprintf("curl -sS https://example.com:%d", front.Port()), "hello"},
		{"test $(df --output=size -BG / | tr -dc 0-9) -ge 48; echo $?", "0"},
		{"systemctl is-system-running --wait; systemctl is-active guest-login", "running\nactive"},
	} {
		if got := run(check.command); got != check.want {
			t.Errorf("%s printed %q, want %q", check.command, got, check.want)
		}
	}
	if disk, err := os.Stat(d.find("rented").file(diskFile)); err != nil || disk.Size() > 200<<20 {
		t.Errorf("a disk of 50 GiB takes %d bytes of the host's (%v)", disk.Size(), err)
	}

	// A reboot is no end, and keeps the host key.
	firstBoot := run("cat /proc/sys/kernel/random/boot_id")
	run("systemctl reboot --force >/dev/null 2>&1 &")
	eventually(t, "the reboot", func() bool {
		run, err = login(d, status, key)
		return err == nil && !slices.Contains([]string{"", firstBoot}, run("cat /proc/sys/kernel/random/boot_id"))
	})
	if got := run("guest-login.sh token again; test -s /usr/local/bin/berth; echo $?"); got != "rented for again\n0" {
		t.Errorf("after a reboot: %q", got)
	}

	// A guest that cannot be saved shuts down at the power button, and comes back with the same host key and its data.
	if got := run("systemctl is-system-running --wait; echo kept >/root/unflushed"); got != "running" {
		t.Errorf("after a reboot the system is %q", got)
	}
	d.saveTime, d.stopTime = 0, patience
	must(t, d.Close())
	d = s.open(t)
	must(t, d.Revive(t.Context(), "rented"))
	eventually(t, "the boot", func() bool {
		run, err = login(d, status, key)
		return err == nil
	})
	if got := run("cat /root/unflushed"); got != "kept" {
		t.Errorf("after a shutdown: %q", got)
	}

	run("systemctl poweroff --force >/dev/null 2>&1 &")
	if end := d.await(t, "rented", ended).End; end.Reason != PoweredOff {
		t.Errorf("the end is %+v", end)
	}
}

// login connects from the guest's gateway, and accepts only the host key that the guest reported.
// What it returns runs a command and gives its output, if the connection lasts that long.
func login(d daemon, status Status, key ssh.Signer) (func(command string) string, error) {
	hostKey, _, _, _, err := ssh.ParseAuthorizedKey([]byte(status.HostKeys[0].Type + " " + status.HostKeys[0].PublicKey))
	if err != nil {
		return nil, err
	}
	var client *ssh.Client
	err = d.find(status.ID).network.Namespace().Do(func() (err error) {
		client, err = ssh.Dial("tcp4", netns.GuestAddress+":22", &ssh.ClientConfig{
			User: "root", Auth: []ssh.AuthMethod{ssh.PublicKeys(key)}, HostKeyCallback: ssh.FixedHostKey(hostKey), Timeout: time.Second,
		})
		return err
	})
	return func(command string) string {
		defer time.AfterFunc(patience, func() { client.Close() }).Stop()
		session, err := client.NewSession()
		if err != nil {
			return ""
		}
		defer session.Close()
		output, _ := session.CombinedOutput(command)
		return strings.TrimSpace(string(output))
	}, err
}

// BenchmarkBareBoot is the time from Start until the host keys and an address that runcmd writes are reported.
// It is the baseline for the time from a receipt to Held.
func BenchmarkBareBoot(b *testing.B) {
	d := withGuestImage(b).configured(b)
	spec := Spec{ID: "bare", Memory: 1 << 30, Disk: 10 << 30, UserData: []byte("#cloud-config\nruncmd: [echo bare >/run/guest-fqdn]\n")}
	// On a busy machine, the processor time of the ended QEMUs says more than the clock.
	spent := func() time.Duration {
		var usage syscall.Rusage
		must(b, syscall.Getrusage(syscall.RUSAGE_CHILDREN, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	for _, spec.CPUs = range []int{1, 2} {
		b.Run(fmt.Sprint("cpus=", spec.CPUs), func(b *testing.B) {
			before := spent()
			for b.Loop() {
				must(b, d.Start(b.Context(), spec))
				d.await(b, spec.ID, reported)
				b.StopTimer()
				must(b, d.Destroy(spec.ID))
				b.StartTimer()
			}
			b.ReportMetric((spent()-before).Seconds()/float64(b.N), "cpu-s/op")
		})
	}
}
