//go:build linux

package podnet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"time"

	"github.com/google/renameio/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	networkinglisters "k8s.io/client-go/listers/networking/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/berth/berth/components/podnet/internal/policy"
	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/nft"
	"github.com/berth/berth/internal/sleep"
)

const (
	// maxAllowances bounds a node's rules in each direction.
	maxAllowances = 10_000
	// settleTime gathers the changes of a busy cluster into one write.
	settleTime = 100 * time.Millisecond
	// repairInterval is how long another program's flush leaves the pods open.
	repairInterval = time.Second
	startedFile    = "started-pods.json"
)

// ErrTooManyRules means that policies are enforced, but that some of the traffic which they allow is dropped.
var ErrTooManyRules = fmt.Errorf("its pods' NetworkPolicies need more than %d rules, so some allowed traffic is dropped: merge their ports into ranges", maxAllowances)

// PolicyOptions describe a node's part in NetworkPolicy.
type PolicyOptions struct {
	Client kubernetes.Interface
	Node   string
	Range  netip.Prefix
	// Dir is the one that CNIConfig was given.
	Dir string
}

// Policies keeps a node's nftables rules in step with the cluster's NetworkPolicies.
type Policies struct {
	options    PolicyOptions
	pods       corelisters.PodLister
	namespaces corelisters.NamespaceLister
	policies   networkinglisters.NetworkPolicyLister

	mu      sync.Mutex
	started map[netip.Addr]types.UID
	rules   policy.Rules
	written nft.Table
	err     error
}

// EnforcePolicies returns once the cluster's NetworkPolicies are in force for a node's pods, and keeps them so until ctx
// ends. After that or a crash, the last rules stay and no pod can start. Prepare must have been called.
func EnforcePolicies(ctx context.Context, o PolicyOptions) (_ *Policies, err error) {
	ctx, stop := context.WithCancel(ctx)
	defer func() {
		if err != nil {
			stop()
		}
	}()
	context.AfterFunc(ctx, stop)
	p := &Policies{options: o, started: map[netip.Addr]types.UID{}}
	text, err := os.ReadFile(filepath.Join(o.Dir, startedFile))
	if err == nil {
		err = json.Unmarshal(text, &p.started)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the addresses of the node's pods: %w", err)
	}
	changed, err := p.watch(ctx)
	if err != nil {
		return nil, err
	}
	if err := p.apply(ctx); err != nil {
		return nil, err
	}
	if err := nft.Replace(queueTables()...); err != nil {
		return nil, err
	}
	if err := serveAdmissions(ctx, o.Dir, p.admit); err != nil {
		return nil, err
	}
	go p.follow(ctx, changed)
	return p, nil
}

// Err returns why the rules are not as the policies say, or nil.
func (p *Policies) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

func (p *Policies) watch(ctx context.Context) (<-chan struct{}, error) {
	watches := informers.NewSharedInformerFactory(p.options.Client, 0)
	pods, namespaces, policies := watches.Core().V1().Pods(), watches.Core().V1().Namespaces(), watches.Networking().V1().NetworkPolicies()
	p.pods, p.namespaces, p.policies = pods.Lister(), namespaces.Lister(), policies.Lister()
	changed := make(chan struct{}, 1)
	notify := func(any) { channel.Notify(changed) }
	for _, informer := range []cache.SharedIndexInformer{pods.Informer(), namespaces.Informer(), policies.Informer()} {
		handler := cache.ResourceEventHandlerFuncs{AddFunc: notify, DeleteFunc: notify, UpdateFunc: func(_, now any) { notify(now) }}
		if _, err := informer.AddEventHandler(handler); err != nil {
			return nil, fmt.Errorf("watch pods, namespaces and NetworkPolicies: %w", err)
		}
	}
	watches.Start(ctx.Done())
	watches.WaitForCacheSync(ctx.Done())
	if ctx.Err() != nil {
		return nil, fmt.Errorf("read pods, namespaces and NetworkPolicies from the apiserver: %w", context.Cause(ctx))
	}
	return changed, nil
}

func (p *Policies) follow(ctx context.Context, changed <-chan struct{}) {
	for tick := time.Tick(repairInterval); ctx.Err() == nil; sleep.For(ctx, settleTime) {
		select {
		case <-ctx.Done():
		case <-changed:
			_ = p.apply(ctx) // Err has it
		case <-tick:
			if !p.intact() {
				_ = p.apply(ctx) // Err has it
			}
		}
	}
}

func (p *Policies) intact() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return intact(p.written)
}

// apply writes the rules, unless the kernel has them already.
func (p *Policies) apply(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if ctx.Err() != nil {
		return context.Cause(ctx) // a node that leaves may have removed the table
	}
	cluster := policy.Cluster{Node: p.options.Node, Range: p.options.Range, Started: p.started}
	// A cache never fails.
	cluster.Pods, _ = p.pods.List(labels.Everything())
	cluster.Namespaces, _ = p.namespaces.List(labels.Everything())
	cluster.Policies, _ = p.policies.List(labels.Everything())
	rules := policy.Compile(cluster)
	if p.err = nil; max(len(rules.Egress), len(rules.Ingress)) > maxAllowances {
		p.err = ErrTooManyRules
		rules.Egress, rules.Ingress = rules.Egress[:min(len(rules.Egress), maxAllowances)], rules.Ingress[:min(len(rules.Ingress), maxAllowances)]
	}
	if reflect.DeepEqual(rules, p.rules) && intact(p.written) {
		return nil
	}
	next := policyChains(p.options.Range, rules)
	if err := next.Refill(); err != nil {
		p.written, p.err = nft.Table{}, err
		return err
	}
	p.rules, p.written = rules, next
	return nil
}

// admit returns once the rules are in force for a pod that is about to get its address.
func (p *Policies) admit(ctx context.Context, pod admission) error {
	caughtUp := func(ctx context.Context) (bool, error) { return p.knows(ctx, pod) }
	if err := wait.PollUntilContextCancel(ctx, settleTime, true, caughtUp); err != nil {
		return fmt.Errorf("read the pod and its NetworkPolicies from the apiserver: %w", err)
	}
	if err := p.record(pod); err != nil {
		return fmt.Errorf("record the pod's address: %w", err)
	}
	return p.apply(ctx)
}

// knows reports whether the watches have delivered a pod, and its namespace's policies as they are now. Without the second,
// a policy that was created just before the pod could come too late.
func (p *Policies) knows(ctx context.Context, pod admission) (bool, error) {
	if cached, _ := p.pods.Pods(pod.Namespace).Get(pod.Name); cached == nil || cached.UID != pod.UID {
		return false, nil
	}
	current, err := p.options.Client.NetworkingV1().NetworkPolicies(pod.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return false, err
	}
	watched := p.policies.NetworkPolicies(pod.Namespace)
	for _, now := range current.Items {
		if cached, _ := watched.Get(now.Name); cached == nil || cached.UID != now.UID || cached.Generation < now.Generation {
			return false, nil
		}
	}
	all, err := watched.List(labels.Everything())
	return len(all) == len(current.Items), err
}

// record outlasts the agent, since a pod's status may still name the address that it had before a reboot.
func (p *Policies) record(pod admission) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.started, func(_ netip.Addr, uid types.UID) bool { return uid == pod.UID })
	p.started[pod.Address] = pod.UID
	text, err := json.Marshal(p.started)
	if err != nil {
		return err
	}
	return renameio.WriteFile(filepath.Join(p.options.Dir, startedFile), text, 0o600, renameio.WithTempDir(p.options.Dir))
}
