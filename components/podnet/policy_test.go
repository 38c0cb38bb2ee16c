//go:build linux

package podnet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/components/mesh"
	"github.com/berth/berth/internal/nft"
)

func pod(namespace, name, node, address string, ports ...corev1.ContainerPort) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(name), Labels: map[string]string{"app": name}},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Ports: ports}}},
		Status:     corev1.PodStatus{Phase: corev1.PodRunning, PodIP: address},
	}
}

func namespace(name string) *corev1.Namespace {
	return &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"name": name}}}
}

func networkPolicy(t *testing.T, name, spec string) *networkingv1.NetworkPolicy {
	policy := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}}
	must(t, yaml.UnmarshalStrict([]byte("{"+strings.ReplaceAll(spec, "\t", " ")+"}"), &policy.Spec))
	return policy
}

// enforce runs until stop is called or the test ends.
func enforce(t *testing.T, client *fake.Clientset, dir string) (p *Policies, stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	p, err := EnforcePolicies(ctx, PolicyOptions{Client: client, Node: "here", Range: options().Range, Dir: dir})
	must(t, err)
	stop = func() {
		cancel()
		_ = p.Err() // it waits for a write that is under way
	}
	t.Cleanup(stop)
	return p, stop
}

// A host is a pod or a machine.
type host struct {
	place
	address string
}

type hosts map[string]host

// connects tries a flow such as "web store tcp 80", and a reply to it. A fifth word is the address to dial.
func (h hosts) connects(t *testing.T, flow string, wait time.Duration) bool {
	t.Helper()
	words := append(strings.Fields(flow), "")
	from, to, network, port := h[words[0]], h[words[1]], words[2]+"4", words[3]
	dialer := net.Dialer{Timeout: wait, LocalAddr: &net.TCPAddr{IP: net.ParseIP(from.address)}}
	must(t, to.place(func() error {
		if network == "tcp4" {
			listener, err := net.Listen(network, to.address+":"+port)
			t.Cleanup(func() { _ = listener.Close() })
			return err
		}
		dialer.LocalAddr = &net.UDPAddr{IP: net.ParseIP(from.address)}
		echo, err := net.ListenPacket(network, to.address+":"+port)
		t.Cleanup(func() { _ = echo.Close() })
		go func() {
			if _, sender, err := echo.ReadFrom(make([]byte, 1)); err == nil {
				_, _ = echo.WriteTo([]byte{1}, sender)
			}
		}()
		return err
	}))
	if words[4] != "" {
		to.address = words[4]
	}
	return from.place(func() error {
		conn, err := dialer.Dial(network, to.address+":"+port)
		if err != nil {
			return err
		}
		defer conn.Close()
		if network == "tcp4" {
			return nil
		}
		_, errWrite := conn.Write([]byte{1})
		_ = conn.SetDeadline(time.Now().Add(wait))
		_, errRead := conn.Read(make([]byte, 1))
		return errors.Join(errWrite, errRead)
	}) == nil
}

// expect takes flows with commas between them. One that starts with ! must fail.
func (h hosts) expect(t *testing.T, flows string) {
	t.Helper()
	for flow := range strings.SplitSeq(flows, ",") {
		flow, blocked := strings.CutPrefix(strings.TrimSpace(flow), "!")
		t.Run(flow, func(t *testing.T) {
			if h.connects(t, flow, map[bool]time.Duration{true: moment, false: 10 * time.Second}[blocked]) == blocked {
				t.Errorf("it connects: %t", blocked)
			}
		})
	}
}

// serveStore makes 10.43.0.5 a Service for the pod at 10.42.1.2, as kube-proxy would.
func serveStore(t *testing.T) {
	store := netip.MustParsePrefix("10.42.1.2/32")
	must(t, nft.Replace(nft.Table{Name: "service", Chains: []nft.Chain{{
		Name: "dnat", Type: nftables.ChainTypeNAT, Hook: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest,
		Rules: []nft.Rule{slices.Concat(nft.Address(nft.Destination, netip.MustParsePrefix("10.43.0.5/32")), nft.Rule{
			&expr.Immediate{Register: 1, Data: store.Addr().AsSlice()}, &expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
		})},
	}, {
		Name: "hairpin", Hook: nftables.ChainHookPostrouting,
		Rules: []nft.Rule{nft.Masquerade(nft.Address(nft.Source, store), nft.Address(nft.Destination, store))},
	}}}))
	t.Cleanup(func() { must(t, nft.Replace(nft.Table{Name: "service"})) })
}

func TestPolicySemantics(t *testing.T) {
	far := plug(t, mesh.Device, "10.42.1.1", "10.42.0.0/16", "10.42.2.2", "10.42.2.3")
	world := plug(t, "eth0", "192.0.2.1", "0.0.0.0/0", "192.0.2.2", "192.0.2.130", "240.0.0.1")
	h := hosts{
		"store": {plugPod(t, 2), "10.42.1.2"}, "web": {plugPod(t, 3), "10.42.1.3"}, "audit": {plugPod(t, 4), "10.42.1.4"}, "heir": {plugPod(t, 5), "10.42.1.5"},
		"cache": {far, "10.42.2.2"}, "metrics": {far, "10.42.2.3"}, "node": {onNode, "10.42.1.1"},
		"world": {world, "192.0.2.2"}, "excepted": {world, "192.0.2.130"}, "last": {world, "240.0.0.1"},
	}
	prepare(t)
	serveStore(t)
	ended, forged := pod("shop", "ended", "here", "10.42.1.5"), pod("shop", "forged", "there", "10.42.1.4")
	ended.Status.Phase, ended.Labels["app"], forged.Labels["app"] = corev1.PodSucceeded, "web", "web"
	objects := []runtime.Object{
		namespace("shop"), namespace("ops"), ended, forged, pod("ops", "heir", "here", "10.42.1.5"),
		pod("shop", "store", "here", "10.42.1.2", corev1.ContainerPort{Name: "data", ContainerPort: 5432}),
		pod("shop", "web", "here", "10.42.1.3", corev1.ContainerPort{Name: "data", ContainerPort: 8080}),
		pod("shop", "cache", "there", "10.42.2.2", corev1.ContainerPort{Name: "data", ContainerPort: 6379}),
		pod("ops", "audit", "here", "10.42.1.4"), pod("ops", "metrics", "there", "10.42.2.3"),
	}
	const store, in, out = "podSelector: {matchLabels: {app: store}}, ", "policyTypes: [Ingress], ", "policyTypes: [Egress], "
	for _, c := range []struct {
		name     string
		policies []string
		flows    string
	}{
		{"none", nil, "web store tcp 80, cache store udp 53, store world tcp 80"},
		{"deny ingress", []string{in}, `!web store tcp 80, !cache web udp 53, !web store tcp 80 10.43.0.5, store audit tcp 80, store world udp 53,
			node store tcp 80, store store tcp 80 10.43.0.5`},
		{"deny egress", []string{store + out}, "!store web tcp 80, !store cache udp 53, !store world tcp 80, web store tcp 80, cache store udp 53, store node udp 53"},
		{"allow all", []string{"policyTypes: [Ingress, Egress], ingress: [{}], egress: [{}]"}, "metrics store tcp 80, store world udp 53"},
		{"rules of a type that is not listed", []string{store + in + "egress: [{to: [{podSelector: {}}]}]"}, "store world tcp 80"},
		{"pod selector", []string{store + in + "ingress: [{from: [{podSelector: {matchExpressions: [{key: app, operator: In, values: [web, cache, metrics]}]}}]}]"},
			"web store tcp 80, web store tcp 80 10.43.0.5, cache store udp 53, !metrics store tcp 80, !audit store tcp 80, !audit store tcp 80 10.43.0.5, !heir store tcp 80"},
		{"namespace selector", []string{store + in + "ingress: [{from: [{namespaceSelector: {matchLabels: {name: ops}}}]}]"},
			"audit store tcp 80, metrics store tcp 80, !web store tcp 80"},
		{"both selectors", []string{store + in + "ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: metrics}}}]}]"},
			"metrics store tcp 80, !audit store tcp 80, !cache store tcp 80"},
		{"selector that matches nothing", []string{store + in + "ingress: [{from: [{podSelector: {matchLabels: {app: none}}}]}]"}, "!web store tcp 80"},
		{"ipBlock", []string{store + out + "egress: [{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [192.0.2.128/25, 10.42.2.2/32]}}]}]"},
			"store world tcp 80, store last udp 53, store metrics tcp 80, !store excepted tcp 80, !store cache tcp 80"},
		{"one block's exception is another's range", []string{store + out + "egress: [{to: [{ipBlock: {cidr: 192.0.2.130/32}}, {ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.128/25]}}]}]"},
			"store excepted tcp 80, store world tcp 80, !store last tcp 80"},
		{"ipBlock of IPv6", []string{store + out + "egress: [{to: [{ipBlock: {cidr: '::/0'}}]}]"}, "!store world tcp 80"},
		{"ports", []string{store + in + "ingress: [{ports: [{port: 80}, {protocol: UDP, port: 250, endPort: 260}, {protocol: SCTP}]}]"},
			"web store tcp 80, !web store udp 80, !web store tcp 81, web store udp 250, web store udp 260, !web store udp 249, !web store udp 261, !web store tcp 255"},
		{"protocol", []string{store + out + "egress: [{ports: [{protocol: UDP}]}]"}, "store world udp 9999, !store world tcp 9999"},
		{"named port in", []string{in + "ingress: [{ports: [{port: data}, {port: data, protocol: UDP}]}]"},
			"audit store tcp 5432, audit web tcp 8080, !audit store tcp 8080, !audit web tcp 5432, !audit store udp 5432"},
		{"named port out", []string{"podSelector: {matchLabels: {app: web}}, " + out + "egress: [{ports: [{port: data}]}]"},
			"web store tcp 5432 10.43.0.5, web cache tcp 6379, !web cache tcp 5432, !web world tcp 6379"},
		{"policies add up, and rules do not mix", []string{
			store + in + "ingress: [{from: [{podSelector: {}}], ports: [{port: 80}]}]", in + "ingress: [{from: [{namespaceSelector: {matchLabels: {name: ops}}}], ports: [{port: 90}]}]",
		}, "web store tcp 80, audit store tcp 90, !web store tcp 90, !audit store tcp 80, !store web tcp 80"},
		{"both ends must agree", []string{out + "egress: [{ports: [{port: 80}, {port: 81}]}]", store + in + "ingress: [{ports: [{port: 81}, {port: 82}]}]"},
			"!web store tcp 80, web store tcp 81, !web store tcp 82"},
	} {
		t.Run(c.name, func(t *testing.T) {
			all := slices.Clone(objects)
			for i, spec := range c.policies {
				all = append(all, networkPolicy(t, fmt.Sprint("policy", i), spec))
			}
			enforce(t, fake.NewSimpleClientset(all...), t.TempDir())
			h.expect(t, c.flows)
		})
	}
}

// The packets are raw ones, so that the kernel needs no SCTP.
func TestPolicyKnowsSCTP(t *testing.T) {
	store, web := plugPod(t, 2), plugPod(t, 3)
	prepare(t)
	policy := networkPolicy(t, "signalling", "policyTypes: [Ingress], ingress: [{ports: [{protocol: SCTP, port: 80, endPort: 81}, {port: 90}]}]")
	enforce(t, fake.NewSimpleClientset(policy, pod("shop", "store", "here", "10.42.1.2"), pod("shop", "web", "here", "10.42.1.3")), t.TempDir())
	var sender, receiver net.PacketConn
	must(t, store(func() (err error) { receiver, err = net.ListenPacket("ip4:132", "10.42.1.2"); return err }))
	defer receiver.Close()
	must(t, web(func() (err error) { sender, err = net.ListenPacket("ip4:132", "10.42.1.3"); return err }))
	defer sender.Close()
	for _, port := range []byte{79, 82, 90, 81} {
		_, err := sender.WriteTo([]byte{1: 1, 3: port, 31: 0}, receiver.LocalAddr())
		must(t, err)
	}
	must(t, receiver.SetReadDeadline(time.Now().Add(patience)))
	packet := make([]byte, 100)
	if _, _, err := receiver.ReadFrom(packet); err != nil || packet[3] != 81 {
		t.Errorf("the first packet to arrive is for port %d (%v)", packet[3], err)
	}
}

func TestNewPodHasNoOpenMoment(t *testing.T) {
	h := hosts{"job": {plugPod(t, 2), "10.42.1.2"}, "web": {plugPod(t, 3), "10.42.1.3"}}
	prepare(t)
	// After a reboot, the status of a pod that no policy selects still has the address that the job gets.
	client := fake.NewSimpleClientset(pod("shop", "job", "here", ""), pod("shop", "web", "here", ""), pod("shop", "stale", "here", "10.42.1.2"))
	late := watch.NewRaceFreeFake()
	client.PrependWatchReactor("networkpolicies", clienttesting.DefaultWatchReactor(late, nil))
	dir := t.TempDir()
	_, stop := enforce(t, client, dir)
	start := func(name string) error {
		return admission{Namespace: "shop", Name: name, UID: types.UID(name), Address: netip.MustParseAddr(h[name].address)}.request(dir)
	}
	h.expect(t, "!web job tcp 80, !job web tcp 80")
	must(t, start("web"))
	h.expect(t, "web job tcp 80")

	t.Log("the pod waits for a policy that the watch has not delivered yet")
	policy := networkPolicy(t, "job", "podSelector: {matchLabels: {app: job}}, policyTypes: [Ingress, Egress], egress: [{ports: [{port: 443}]}]")
	must(t, client.Tracker().Add(policy))
	started := make(chan error, 1)
	go func() { started <- start("job") }()
	select {
	case err := <-started:
		t.Fatalf("the pod starts without its policy: %v", err)
	case <-time.After(3 * settleTime):
	}
	late.Add(policy)
	must(t, <-started)
	const flows = "!job web tcp 80, !web job tcp 80, job web tcp 443"
	h.expect(t, flows)

	t.Log("the rules outlast the agent, and the next one knows whose the addresses are")
	stop()
	h.expect(t, flows)
	enforce(t, fake.NewSimpleClientset(policy, pod("shop", "job", "here", ""), pod("shop", "web", "here", ""), pod("shop", "stale", "here", "10.42.1.2")), dir)
	h.expect(t, flows)
}

func TestPoliciesFollowChanges(t *testing.T) {
	store, web := plugPod(t, 2), plugPod(t, 3)
	network := prepare(t)
	must(t, nft.Replace(nft.Table{Name: "berth-policy-hold", Chains: []nft.Chain{{
		Name: "forward", Hook: nftables.ChainHookForward, Rules: []nft.Rule{nft.Drop()},
	}}}))
	client := fake.NewSimpleClientset(pod("shop", "store", "here", "10.42.1.2"), pod("shop", "web", "here", "10.42.1.3"))
	enforce(t, client, t.TempDir())
	flow := probe{web, "10.42.1.3", store, "10.42.1.2"}
	awaitDropped := func() {
		t.Helper()
		for deadline := time.Now().Add(patience); flow.send(t, moment) != ""; time.Sleep(moment) {
			if time.Now().After(deadline) {
				t.Fatal("the pod stays open")
			}
		}
	}
	flow.passes(t, flow.source)
	must(t, client.Tracker().Add(networkPolicy(t, "friends", "policyTypes: [Ingress], ingress: [{from: [{podSelector: {matchLabels: {app: friend}}}]}]")))
	awaitDropped()

	conn := new(nftables.Conn)
	conn.FlushRuleset()
	must(t, conn.Flush())
	awaitDropped()
	must(t, network.Refresh())
	if !slices.Contains(tables(t), nodeTable) {
		t.Errorf("after a flush there are only the tables %v", tables(t))
	}

	friend := pod("shop", "web", "here", "10.42.1.3")
	friend.Labels["app"] = "friend"
	_, err := client.CoreV1().Pods("shop").Update(t.Context(), friend, metav1.UpdateOptions{})
	must(t, err)
	flow.passes(t, flow.source)
}

func TestLargePolicyStaysClosed(t *testing.T) {
	h := hosts{"store": {plugPod(t, 2), "10.42.1.2"}, "world": {plug(t, "eth0", "192.0.2.1", "0.0.0.0/0", "192.0.2.2"), "192.0.2.2"}}
	prepare(t)
	var wide networkingv1.NetworkPolicyEgressRule
	for i := range 5000 {
		wide.To = append(wide.To, networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: fmt.Sprintf("192.0.%d.%d/32", i/128, i%128*2)}})
	}
	wide.Ports = []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromInt(80))}}
	var long networkingv1.NetworkPolicyEgressRule
	for i := range maxAllowances {
		long.Ports = append(long.Ports, networkingv1.NetworkPolicyPort{Port: new(intstr.FromInt(1000 + i))})
	}
	policy := networkPolicy(t, "large", "policyTypes: [Egress]")
	policy.Spec.Egress = []networkingv1.NetworkPolicyEgressRule{wide, long}
	p, _ := enforce(t, fake.NewSimpleClientset(policy, pod("shop", "store", "here", "10.42.1.2")), t.TempDir())
	h.expect(t, "store world tcp 80, store world tcp 9000, !store world tcp 81, !store world tcp 10999")
	if !errors.Is(p.Err(), ErrTooManyRules) {
		t.Errorf("the error is %v", p.Err())
	}
}
