//go:build linux

package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/lifecycle"
)

// This file decides when a serving cluster rolls, and reports on it.

const (
	defaultPodWait = 30 * time.Minute
	observeFor     = time.Minute
)

// An observation is what was seen of a new slot in its first minute.
type observation struct {
	members               []api.MemberStatus
	readyNodes            int32
	restarts, nodeChanges int
}

// upgrade takes the next step towards the version in the spec.
func (p *pass) upgrade(ctx context.Context) error {
	c, u := p.cluster, &p.cluster.Status.Upgrade
	if p.in.roll != nil {
		if err := p.advanceRoll(ctx); err != nil || p.in.roll != nil {
			return err
		}
	}
	begun := u.Phase == api.UpgradeWaiting || u.Phase == api.UpgradeRolling
	switch {
	case !c.Upgrading() && begun:
		p.noteUpgrade(api.UpgradeFailed, "it was called off")
		return nil
	case !c.Upgrading():
		p.observe()
		return nil
	case u.To == c.Spec.Version && u.Phase.Stuck() && u.Generation == c.Generation:
		return nil
	case u.To != c.Spec.Version || !begun:
		*u = api.Upgrade{Phase: api.UpgradeWaiting, From: c.Status.Version, To: c.Spec.Version, StartedAt: metav1.Now()}
	}
	u.Generation = c.Generation
	broken, err := p.brokenRule(ctx)
	if broken != nil {
		p.noteUpgrade(api.UpgradeRefused, broken.Error())
		return nil
	} else if err != nil {
		return err
	}
	pod, err := p.in.plane.access.RunningPod(ctx)
	if err != nil {
		return err
	}
	until := u.StartedAt.Add(cmp.Or(c.Spec.PodWait, &metav1.Duration{Duration: defaultPodWait}).Duration)
	if u.PodsRunning = pod != ""; u.PodsRunning && time.Until(until) > 0 {
		p.noteUpgrade(api.UpgradeWaiting, fmt.Sprintf("waiting until %s for pods to end, such as %s; --pod-wait 0s goes ahead now", until.UTC().Format(time.RFC3339), pod))
		p.after(min(probeInterval, time.Until(until)))
		return nil
	}
	return p.beginRoll()
}

// interruptUpgrade keeps the status true for a cluster that does not serve, where no upgrade goes on.
func (p *pass) interruptUpgrade(d lifecycle.Decision) {
	switch u := p.cluster.Status.Upgrade; {
	case u.Phase == api.UpgradeObserving && d.Phase != api.PhaseInitializing:
		p.noteUpgrade(api.UpgradeCompleted, u.Message+"; it stopped serving within the minute after")
	case u.Phase != api.UpgradeWaiting && u.Phase != api.UpgradeRolling:
	case !p.cluster.Upgrading():
		p.noteUpgrade(api.UpgradeFailed, "it was called off")
	default:
		p.noteUpgrade(api.UpgradeWaiting, "it was interrupted, and begins again when the cluster is next Ready")
	}
}

func (p *pass) noteUpgrade(phase api.UpgradePhase, message string) {
	u := &p.cluster.Status.Upgrade
	if u.Phase != phase {
		p.in.log.Info("the upgrade changed", "from", u.From, "to", u.To, "phase", phase, "message", message)
	}
	u.Phase, u.Message = phase, brief(message)
}

// brokenRule returns why the upgrade is refused. err is why that cannot be known.
func (p *pass) brokenRule(ctx context.Context) (broken, err error) {
	access, u := p.in.plane.access, p.cluster.Status.Upgrade
	if broken = api.CheckUpgrade(u.From, u.To); broken != nil {
		return broken, nil
	}
	if !api.SameMinor(u.From, u.To) && p.in.plane.store.Overdrawn() {
		return errors.New("the cluster holds far more than limits.storage or its account's quota allows, and a new minor version adds objects: delete some first"), nil
	}
	stray, err := access.StrayEndpoint(ctx)
	if stray != "" {
		return fmt.Errorf("pods must reach the apiserver through the front alone, which is all that follows a swap: remove %s", stray), nil
	} else if err != nil {
		return nil, err
	}
	err = access.EachKubelet(ctx, func(node, kubelet string) { broken = cmp.Or(broken, api.CheckKubelet(u.To, node, kubelet)) })
	return broken, err
}

func (p *pass) observe() {
	u, seen := p.cluster.Status.Upgrade, &p.in.observed
	if u.Phase != api.UpgradeObserving || u.SwappedAt == nil {
		return
	}
	members, ready := p.in.plane.running(), p.cluster.Status.Nodes.Ready
	if seen.members != nil {
		for i := range min(len(members), len(seen.members)) {
			if members[i] != seen.members[i] {
				seen.restarts++
			}
		}
		seen.nodeChanges += int(max(ready-seen.readyNodes, seen.readyNodes-ready))
	}
	seen.members, seen.readyNodes = members, ready
	if left := time.Until(u.SwappedAt.Add(observeFor)); left > 0 {
		p.after(left)
		return
	}
	p.noteUpgrade(api.UpgradeCompleted, fmt.Sprintf("%s; in the minute after, members restarted %d times and the number of ready nodes changed %d times",
		u.Message, seen.restarts, seen.nodeChanges))
}
