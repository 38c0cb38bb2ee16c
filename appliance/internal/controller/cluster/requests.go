//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/sleep"
)

// An action is what a user may ask of a reconcile that no field of the spec says.
type action int

const (
	actionNone action = iota
	actionSleep
	// actionAwaitSleep ends with errFallingAsleep until the cluster sleeps.
	actionAwaitSleep
	actionRepair
)

// A request waits for the next reconcile of a cluster. Its caller hears back when that has written the status.
type request struct {
	action action
	err    error
	done   chan struct{}
}

// A batch is the requests that one reconcile handles.
type batch []*request

func (c *Controller) takeRequests(key types.NamespacedName) batch {
	c.mu.Lock()
	defer c.mu.Unlock()
	taken := c.requests[key]
	delete(c.requests, key)
	return taken
}

func (b batch) perform(ctx context.Context, s *scope) {
	for _, r := range b {
		switch {
		case r.action == actionNone:
		case s.placement.Relay:
			r.err = s.holder.Refusal(s.cluster.Name)
		case r.action == actionSleep:
			r.err = s.hosted.sleep.sleepNow(ctx, s)
		case r.action == actionAwaitSleep:
			r.err = s.hosted.sleep.awaitSleep(s)
		case r.action == actionRepair:
			r.err = repair(ctx, s)
		}
	}
}

// notStored fails the actions whose effect is lost with the status.
func (b batch) notStored(err error) {
	for _, r := range b {
		if r.action != actionNone && r.err == nil {
			r.err = fmt.Errorf("the change was not stored, so it will not last; try again: %w", err)
		}
	}
}

func (b batch) fail(err error) {
	for _, r := range b {
		r.err = err
	}
}

func (b batch) answer() {
	for _, r := range b {
		close(r.done)
	}
}

func (c *Controller) ask(ctx context.Context, key types.NamespacedName, a action) error {
	r := &request{action: a, done: make(chan struct{})}
	c.mu.Lock()
	c.requests[key] = append(c.requests[key], r)
	c.mu.Unlock()
	c.Enqueue(key)
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Sleep puts a cluster to sleep now and ends its open watches. It fails if the cluster has work to do.
func (c *Controller) Sleep(ctx context.Context, key types.NamespacedName) error {
	err := c.ask(ctx, key, actionSleep)
	if h := c.find(key); err != nil || h == nil || !h.Visits.ParkedWithin(reconcileTimeout) {
		return err
	}
	for {
		if err := c.ask(ctx, key, actionAwaitSleep); !errors.Is(err, errFallingAsleep) {
			return err
		}
		sleep.For(ctx, parkInterval)
	}
}

// Repair writes a cluster's identity files from the vault, and lets it start again.
func (c *Controller) Repair(ctx context.Context, key types.NamespacedName) error {
	return c.ask(ctx, key, actionRepair)
}

// Sync returns when a cluster has been reconciled.
func (c *Controller) Sync(ctx context.Context, key types.NamespacedName) error {
	return c.ask(ctx, key, actionNone)
}

// SyncAll returns when each cluster has been reconciled, so that its port is open and its status is this daemon's.
func (c *Controller) SyncAll(ctx context.Context) error {
	var clusters api.ClusterList
	if err := c.options.Objects.List(ctx, &clusters); err != nil {
		return fmt.Errorf("list the clusters: %w", err)
	}
	var syncs sync.WaitGroup
	for _, cluster := range clusters.Items {
		// A cluster's trouble shows in its own status.
		syncs.Go(func() { _ = c.Sync(ctx, client.ObjectKeyFromObject(&cluster)) })
	}
	syncs.Wait()
	return ctx.Err()
}
