//go:build linux

package podnet

import (
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"
)

func pod(name, role, address string, phase corev1.PodPhase) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, Labels: map[string]string{"role": role}},
		Spec:       corev1.PodSpec{NodeName: "here"},
		Status:     corev1.PodStatus{Phase: phase, PodIPs: []corev1.PodIP{{IP: address}}},
	}
}

// enforce starts the engine. Without nft_queue, iptables' older way into the queue stands in for the engine's own rules.
func enforce(t *testing.T, client kubernetes.Interface) {
	ctx, stop := context.WithCancel(context.Background())
	t.Cleanup(func() {
		for stop(); queueIsBound(); {
			time.Sleep(moment)
		}
	})
	err := EnforcePolicies(ctx, client, "here", nil)
	if !errors.Is(err, ErrNoQueue) {
		must(t, err)
		return
	}
	if got := tables(t); !slices.Equal(got, []string{nodeTable}) {
		t.Errorf("the refusal leaves the tables %v", got)
	}
	ended, err := startEngine(ctx, client, "here", slog.New(slog.DiscardHandler))
	must(t, err)
	must(t, awaitEngine(ctx, ended))
	queue := &expr.Target{Name: "NFQUEUE", Info: new(xt.Unknown(binary.NativeEndian.AppendUint16(nil, engineQueue)))}
	must(t, replaceTables(table{name: "stand-in", chains: []chain{{
		name: "forward", kind: nftables.ChainTypeFilter, hook: nftables.ChainHookForward, priority: nftables.ChainPriorityFilter, rules: []rule{{queue}},
	}}}))
	t.Cleanup(func() { must(t, replaceTables(table{name: "stand-in"})) })
}

func TestPolicy(t *testing.T) {
	prepare(t)
	store, web, other, heir := plugPod(t, 2), plugPod(t, 3), plugPod(t, 4), plugPod(t, 5)
	world := plug(t, "eth0", "192.0.2.1", "0.0.0.0/0", "192.0.2.2")
	role := func(name string) *metav1.LabelSelector {
		return &metav1.LabelSelector{MatchLabels: map[string]string{"role": name}}
	}
	enforce(t, fake.NewSimpleClientset(
		pod("store", "store", "10.42.1.2", corev1.PodRunning), pod("web", "web", "10.42.1.3", corev1.PodRunning),
		pod("other", "other", "10.42.1.4", corev1.PodRunning), pod("ended", "web", "10.42.1.5", corev1.PodSucceeded),
		&networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "store"}, Spec: networkingv1.NetworkPolicySpec{
			PodSelector: *role("store"), PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress},
			Ingress: []networkingv1.NetworkPolicyIngressRule{{From: []networkingv1.NetworkPolicyPeer{{PodSelector: role("web")}}}},
		}},
	))
	for _, p := range []probe{
		{other, "10.42.1.4", store, "10.42.1.2"}, {heir, "10.42.1.5", store, "10.42.1.2"},
		{store, "10.42.1.2", web, "10.42.1.3"}, {store, "10.42.1.2", world, "192.0.2.2"},
	} {
		p.isDropped(t)
	}
	for _, p := range []probe{
		{web, "10.42.1.3", store, "10.42.1.2"}, {other, "10.42.1.4", web, "10.42.1.3"}, {onNode, "10.42.1.1", store, "10.42.1.2"},
		{store, "10.42.1.2", onNode, DNSAddress}, {store, "10.42.1.2", onNode, "198.18.255.254"},
	} {
		p.passes(t, p.source)
	}
}

func TestSelectedPodsStayClosedWithoutTheEngine(t *testing.T) {
	prepare(t)
	selected, b, c := plugPod(t, 2), plugPod(t, 3), plugPod(t, 4)
	in, out := probe{b, "10.42.1.3", selected, "10.42.1.2"}, probe{selected, "10.42.1.2", b, "10.42.1.3"}
	engineStarts := func(addresses ...nftables.SetElement) {
		must(t, replaceTables(table{name: engineTable, sets: map[string][]nftables.SetElement{engineSet: addresses}, chains: []chain{{name: "postrouting"}}}))
	}
	engineStarts()
	must(t, hold())
	in.passes(t, in.source)

	engineStarts(nftables.SetElement{Key: net.ParseIP("10.42.1.2").To4()})
	// The agent stops, and then starts again with an engine that fails.
	must(t, hold())
	must(t, hold())
	if releaseHold() == nil {
		t.Error("the hold ends although the engine has no table")
	}
	in.isDropped(t)
	out.isDropped(t)
	probe{b, "10.42.1.3", c, "10.42.1.4"}.passes(t, "10.42.1.3")

	engineStarts()
	must(t, releaseHold())
	in.passes(t, in.source)
}
