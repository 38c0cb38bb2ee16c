//go:build linux

package cluster

import (
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

// stopGrace is short because members keep nothing: every write is in PostgreSQL already.
const stopGrace = 500 * time.Millisecond

// A plane is the parts of a cluster that run only while it is awake. When it is cold, only its Group is set.
type plane struct {
	kube.Plane
	store   *kine.Store
	access  *kube.Access
	members map[kube.Member]*process.Process
	// checked is true if every member has passed its check since it was started or adopted.
	checked bool
	// relieved is true while the other slot runs the controller-manager and the scheduler.
	relieved bool
	// bootstrapped is true if the hardening was applied since the last start, and retryAt is when to try that again.
	bootstrapped bool
	retryAt      time.Time
	// answeredAt is when the apiserver last said that it is ready.
	answeredAt time.Time
	// silentSince is when it stopped answering at all, or zero.
	silentSince time.Time
	// trimAt is when it is next asked to collect its garbage, and trimRevision where the store stood the last time.
	trimAt       time.Time
	trimRevision int64
	// strikes counts the failed checks of the controller-manager and of the scheduler.
	strikes [2]int

	// These are the settings that the members run with.
	launch kube.Launch
	limits process.Limits
}

func (p *plane) alive(member kube.Member) bool {
	return p.members[member] != nil && p.members[member].Alive()
}

// down names the members that are missing or dead, or else all if they are unchecked.
func (p *plane) down() (members []kube.Member) {
	for _, member := range kube.Members() {
		if !p.alive(member) && (member == kube.APIServer || !p.relieved) {
			members = append(members, member)
		}
	}
	if members == nil && !p.checked {
		return kube.Members()
	}
	return members
}

// takeEnded returns the members that have ended unasked since the last call.
func (p *plane) takeEnded() (ended []kube.Member) {
	for _, member := range kube.Members() {
		if p.members[member] != nil && !p.alive(member) {
			ended = append(ended, member)
			delete(p.members, member)
		}
	}
	return ended
}

func (p *plane) running() (members []api.MemberStatus) {
	for _, member := range kube.Members() {
		if p.alive(member) {
			members = append(members, api.MemberStatus{Name: string(member), PID: int32(p.members[member].PID)})
		}
	}
	return members
}

// renew issues the members' certificates, and the first time makes the way to the apiserver.
func (p *plane) renew(lifetime time.Duration) (err error) {
	if err := p.WriteSlot(lifetime); err != nil {
		return err
	}
	if p.access == nil {
		p.access, err = p.Connect()
	}
	return err
}

func (p *plane) limit(limits process.Limits) error {
	if limits == p.limits {
		return nil
	}
	if err := p.Group.Limit(limits); err != nil {
		return err
	}
	p.limits = limits
	return nil
}

// stopMembers stops members side by side. Removing the group deals with any that stay.
func (p *plane) stopMembers(members ...kube.Member) {
	var stops sync.WaitGroup
	for _, member := range members {
		if running := p.members[member]; running != nil {
			stops.Go(func() { _ = running.Stop(unix.SIGTERM, stopGrace) })
			delete(p.members, member)
		}
	}
	stops.Wait()
}

// stopSlot ends the members, and leaves what the slots share.
func (p *plane) stopSlot() {
	if p.access != nil {
		p.access.Close()
	}
	p.stopMembers(controllers()...)
	p.stopMembers(kube.APIServer)
}

// controllers are the members of which only one may run at a time.
func controllers() []kube.Member { return []kube.Member{kube.ControllerManager, kube.Scheduler} }

// stop undoes a start in reverse order. It also ends members that were never adopted.
func (p *plane) stop() error {
	p.stopSlot()
	err := p.Group.Remove()
	if p.store != nil {
		p.store.Close()
	}
	if p.Network != nil {
		err = errors.Join(err, p.Network.Detach())
	}
	*p = plane{Plane: kube.Plane{Group: p.Group}}
	return err
}
