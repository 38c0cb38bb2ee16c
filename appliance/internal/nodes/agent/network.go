//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/mesh"
	"github.com/berth/berth/components/podnet"
	"github.com/berth/berth/internal/accept"
	"github.com/berth/berth/internal/duplex"
	"github.com/berth/berth/internal/sleep"
	"github.com/berth/berth/internal/tcpmss"
)

const (
	// statusAddress serves the mesh's /status, /healthz and /metrics.
	statusAddress = "127.0.0.1:10244"
	// maxPodConnections leaves the kubelet some of the link's streams to the apiserver.
	maxPodConnections = 300
)

func podNetwork(own netip.Prefix) podnet.Options {
	return podnet.Options{
		Range: own, Pods: netip.MustParsePrefix(kube.PodRange), Services: netip.MustParsePrefix(kube.ServiceRange), MTU: mesh.MTU,
		Local: []netip.Addr{netip.MustParseAddr(kube.AdvertiseAddress)},
	}
}

// openNetwork joins the mesh, opens the ways to and from the apiserver, and returns a client with the node's rights.
func (a *agent) openNetwork(ctx context.Context, state wire.State) (client kubernetes.Interface, err error) {
	network := podNetwork(a.worker.Range)
	var m *mesh.Mesh
	if err := a.retry(ctx, "preparing the network", func() (err error) {
		if err := podnet.InstallPlugins(a.worker.Path(kube.WorkerPluginsDir), runtimeDir+"/cni"); err != nil {
			return err
		}
		if a.network, err = podnet.Prepare(network); err == nil {
			m, err = mesh.Open(mesh.Options{Link: a.link, Range: network.Range, Routes: []netip.Prefix{network.Pods, network.Services}, Log: a.log})
		}
		return err
	}); err != nil {
		return nil, err
	}
	a.goroutines.Go(func() { a.keepNetwork(ctx) })
	a.goroutines.Go(func() {
		defer m.Close()
		a.follow(ctx, "update the routes to other nodes", func(state wire.State) error { return a.setPeers(m, state.Peers) })
	})

	var forPods, forNode, status net.Listener
	if err := a.retry(ctx, "opening its ports", func() error {
		return errors.Join(
			listen(ctx, &forPods, net.JoinHostPort(kube.AdvertiseAddress, strconv.Itoa(state.APIServerPort))),
			listen(ctx, &forNode, "127.0.0.1:0"), listen(ctx, &status, statusAddress))
	}); err != nil {
		return nil, err
	}
	tunnels, errTunnels := a.link.Listen(wire.TunnelService)
	visitors, errVisitors := a.link.Listen(wire.VisitorService)
	if err := errors.Join(errTunnels, errVisitors); err != nil {
		return nil, err
	}
	places := make(chan struct{}, maxPodConnections)
	go each(forPods, func(conn net.Conn) {
		if network.IsProbe(conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()) {
			_ = conn.Close()
			return
		}
		select {
		case places <- struct{}{}:
			a.forward(ctx, conn)
			<-places
		default:
			_ = conn.Close()
		}
	})
	go each(forNode, func(conn net.Conn) {
		a.own.Store(conn, nil)
		defer a.own.Delete(conn)
		a.forward(ctx, conn)
	})
	go each(tunnels, a.fromDaemon(func(conn *link.Conn) { a.tunnel(ctx, conn) }))
	go each(visitors, a.fromDaemon(func(conn *link.Conn) {
		_ = link.ServeBundle(ctx, conn, func(strand link.Strand) { a.tunnel(ctx, strand) }) // the daemon opens another
	}))
	go func() { _ = (&http.Server{Handler: m.Handler(), ReadHeaderTimeout: time.Minute}).Serve(status) }()

	if err := a.certify(ctx, "https://"+forNode.Addr().String()); err != nil {
		return nil, err
	}
	cfg, err := clientcmd.BuildConfigFromFlags("", a.worker.Path(kube.WorkerKubeconfigFile))
	if err != nil {
		return nil, err
	}
	cfg.UserAgent, cfg.QPS, cfg.WarningHandler = "berth-node", 50, rest.NoWarnings{}
	cfg.Burst = 100
	return kubernetes.NewForConfig(cfg)
}

// listen opens a port until ctx ends, unless it is open already.
func listen(ctx context.Context, listener *net.Listener, address string) error {
	if *listener != nil {
		return nil
	}
	// On the appliance itself, the cluster's API proxy has the same port on every address.
	opened, err := tcpmss.ListenBeside(address)
	if err == nil {
		*listener = opened
		context.AfterFunc(ctx, func() { _ = opened.Close() })
	}
	return err
}

func each(listener net.Listener, serve func(net.Conn)) {
	accept.Each(listener, func(conn net.Conn) { go serve(conn) })
}

func (a *agent) setPeers(m *mesh.Mesh, listed []wire.Peer) error {
	var peers []mesh.Peer
	var nearby []netip.AddrPort
	for _, peer := range listed {
		key, err := link.ParseKey(peer.Key)
		if err != nil {
			return err
		}
		ticket := link.Ticket{Peer: link.Peer{Key: key, Addrs: peer.Addresses}, Relay: &a.relay}
		peers, nearby = append(peers, mesh.Peer{Name: peer.Node, Ticket: ticket, Range: peer.PodRange}), append(nearby, peer.Addresses...)
	}
	a.nearby.Store(&nearby)
	return m.SetPeers(peers)
}

// forward carries a connection to the cluster's API proxy. Its TLS ends there.
func (a *agent) forward(ctx context.Context, near net.Conn) {
	far, err := a.dial(ctx, wire.APIServerService)
	if err != nil {
		_ = near.Close()
		return
	}
	duplex.Join(near, far)
}

// fromDaemon serves the streams of the cluster's daemon, and of no one else.
func (a *agent) fromDaemon(serve func(*link.Conn)) func(net.Conn) {
	return func(conn net.Conn) {
		if far := conn.(*link.Conn); far.Peer() == a.ticket.Load().Key {
			serve(far)
		} else {
			_ = far.Reset()
		}
	}
}

// tunnel connects a stream to this node or one of its pods, and nothing else.
func (a *agent) tunnel(ctx context.Context, far link.Strand) {
	line, _ := link.ReadLine(far) // a part of one is no address
	address, udp := strings.CutPrefix(line, wire.UDPPrefix)
	target, err := netip.ParseAddrPort(address)
	var near net.Conn
	if err == nil && a.worker.Range.Contains(target.Addr()) {
		near, err = (&net.Dialer{Timeout: 8 * time.Second}).DialContext(ctx, map[bool]string{true: "udp4", false: "tcp4"}[udp], target.String())
	} else {
		err = fmt.Errorf("%.60q is not in this node's pod range", line)
	}
	if err != nil {
		_, _ = fmt.Fprintln(far, strings.ReplaceAll(err.Error(), "\n", " "))
		_ = far.Close()
		return
	}
	_, _ = fmt.Fprintln(far) // a stream that is broken ends the join
	if udp {
		wire.JoinDatagrams(near, far)
		return
	}
	if target.Addr() == a.worker.Address() {
		// The kubelet hangs up on `kubectl exec` without waiting for its reader.
		duplex.Join(duplex.LetFinish(near), far)
		return
	}
	duplex.Join(near, far)
}

// keepNetwork repairs the machine's side of the pod network until ctx ends.
func (a *agent) keepNetwork(ctx context.Context) {
	const step = "keep the pod network"
	for ; ctx.Err() == nil; sleep.For(ctx, checkInterval) {
		if err := a.network.Refresh(); err != nil {
			a.report.failing(step, fmt.Errorf("%s: %w", step, err))
		} else {
			a.report.doing(step, "")
		}
	}
}

// podsDir has the pods' addresses, and the socket on which the CNI plugin asks the agent.
func (a *agent) podsDir() string { return a.worker.Path("addresses") }

func (a *agent) enforcePolicies(ctx context.Context, client kubernetes.Interface) (*podnet.Policies, error) {
	return podnet.EnforcePolicies(ctx, podnet.PolicyOptions{Client: client, Node: a.worker.Name, Range: a.worker.Range, Dir: a.podsDir()})
}

// admitPods has the node take pods while its pod network works, until ctx ends.
func (a *agent) admitPods(ctx context.Context, state wire.State, policies *podnet.Policies) error {
	network := podNetwork(a.worker.Range)
	gate := &podGate{
		path: a.worker.Path(kube.WorkerCNIDir + "/10-berth.conflist"), config: podnet.CNIConfig(network, a.podsDir()), policies: policies, report: a.report,
	}
	if err := a.retry(ctx, "admitting pods", func() (err error) {
		gate.probe, err = podnet.OpenProbe(network, netip.AddrPortFrom(netip.MustParseAddr(kube.AdvertiseAddress), uint16(state.APIServerPort)))
		return err
	}); err != nil {
		return err
	}
	a.goroutines.Go(func() {
		defer gate.probe.Close()
		gate.keep(ctx)
	})
	return nil
}
