//go:build linux

package limits

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// mostTaken is the largest limit on a request, and room for the kernel's buffers.
const mostTaken = 32 << 20

// A port is one of the daemon's, with what a client of it shows.
type port struct {
	host    *rig.Host
	address string
	tls     *tls.Config
}

func portOf(c *rig.Cluster) (port, string) {
	cfg := c.Config()
	settings, err := rest.TLSConfigFor(cfg)
	rig.Check(c.T, err)
	return port{host: c.Host, address: strings.TrimPrefix(cfg.Host, "https://"), tls: settings}, cfg.Host
}

// refuses sends a request without end. The daemon must answer with an error or hang up, before it has taken much.
func (p port) refuses(name string, request *endless) {
	t := p.host.T
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
	defer cancel()
	raw, err := p.host.Dial(ctx, "tcp", p.address)
	rig.Check(t, err)
	context.AfterFunc(ctx, func() { raw.Close() })
	settings := p.tls.Clone()
	settings.ServerName, settings.NextProtos = name, nil
	conn, line := tls.Client(raw, settings), fmt.Sprintf("%.120q", request.head)
	rig.Check(t, conn.HandshakeContext(ctx))
	sent := make(chan int64)
	go func() {
		n, _ := io.Copy(conn, io.LimitReader(request, mostTaken))
		if n == mostTaken {
			cancel()
		}
		sent <- n
	}()
	answer, _ := io.ReadAll(io.LimitReader(conn, 400)) // a reset may overtake it
	cancel()
	if n := <-sent; n == mostTaken || len(answer) > 0 && !regexp.MustCompile(`^HTTP/1.1 4`).Match(answer) {
		t.Errorf("of %s the daemon took %d MiB, and said %q", line, n>>20, answer)
	}
}

// refusesAll tries a long header, a long string and a deep nest, in a body that states no length.
func (p port) refusesAll(method, address string) {
	p.host.T.Helper()
	to, err := url.Parse(address)
	rig.Check(p.host.T, err)
	head := fmt.Sprintf("%s %s HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n", method, to.RequestURI(), to.Host)
	body := head + "Content-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\nfffffff\r\n"
	for _, request := range []*endless{{head: head + "Long: ", text: "a"}, {head: body + `{"name": "`, text: "a"}, {head: body, text: `{"a":`}} {
		p.refuses(to.Hostname(), request)
	}
}

// holdsAtMost opens more connections than a limit, each stopping inside its first TLS record, and counts those that the daemon takes.
func (p port) holdsAtMost(pid, limit int) {
	t := p.host.T
	t.Helper()
	open := func() int {
		files, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
		rig.Check(t, err)
		return len(files)
	}
	const beyond, others = 1000, 100
	before, most := open(), 0
	for i := range limit + beyond {
		conn, err := p.host.Dial(t.Context(), "tcp", p.address)
		rig.Check(t, err)
		defer conn.Close()
		_, _ = io.WriteString(conn, "\x16\x03\x01\x40\x00\x01") // it may be dropped already
		if i%others == 0 {
			most = max(most, open()-before)
		}
	}
	p.host.Berth("status")
	if most = max(most, open()-before); most > limit+others || most < limit/2 {
		t.Errorf("the daemon held %d connections to %s, and its limit is %d", most, p.address, limit)
	}
}

func TestRequests(t *testing.T) {
	t.Parallel()
	d := rig.NewHost(t).WithBlankImage().Serve("")
	front, frontURL := portOf(d.Create("web"))
	d.Berth("market", "up", "--wait")
	// A member would inherit the cap, so it comes once they run.
	rig.Check(t, unix.Prlimit(d.Status.PID, unix.RLIMIT_DATA, &unix.Rlimit{Cur: memoryCap, Max: memoryCap}, nil))

	control, controlURL := portOf(d.Admin())
	const cluster = "/berth/v1/namespaces/default/clusters/web"
	for _, route := range []string{
		"PUT /berth/v1/config", "POST /berth/v1/restores?name=new", "POST /berth/v1/tokens",
		"POST " + cluster + "/credentials", "POST " + cluster + "/node-tokens", "POST " + cluster + "/images",
		"PUT /berth/v1/namespaces/local--requester/computecontracts/vm/secrets", "POST /apis/socialweb.computer/v1alpha1/namespaces/default/clusters",
	} {
		method, path, _ := strings.Cut(route, " ")
		control.refusesAll(method, controlURL+path)
	}
	front.refusesAll("POST", frontURL+"/api/v1/namespaces/default/configmaps")
	front.holdsAtMost(d.Status.PID, 4096)

	var network api.MarketNetwork
	rig.Check(t, json.Unmarshal([]byte(d.Admin().Kubectl("get", "marketnetwork", "local", "-o", "json")), &network))
	access := network.Status.Network
	settings, err := rest.TLSConfigFor(&rest.Config{TLSClientConfig: rest.TLSClientConfig{CAData: []byte(access.CABundle)}})
	rig.Check(t, err)
	market := port{host: d.Host, address: access.Hosts[access.IngressHost], tls: settings}
	_, number, _ := net.SplitHostPort(market.address)
	app := func(name string) string { return "https://" + name + "." + access.IngressHost + ":" + number }
	for _, address := range []string{
		access.PLCURL + "/" + network.Status.Apps[0].DID, network.Status.BidderPDSURL + "/xrpc/com.atproto.server.createSession",
		app("bidder") + "/xrpc/com.publicdomainrelay.temp.market.submitRfp", app("requester") + "/xrpc/com.publicdomainrelay.temp.market.submitBid",
		app("gateway") + "/xrpc/com.publicdomainrelay.temp.cluster.createCluster",
	} {
		market.refusesAll("POST", address)
	}
	market.holdsAtMost(d.Status.PID, 1024)

	d.Reach("web").Kubectl("create", "configmap", "afterwards")
	d.Berth("market", "up", "--wait")
}
