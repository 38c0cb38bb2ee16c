//go:build linux

package service

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/internal/refusal"
)

// The limits of the streams.
const (
	maxStreams = 8
	maxUnread  = 512
	streamLife = time.Hour
	// lookPause is the least time between two looks of one stream, and lookTimeout the most that one takes.
	lookPause   = 100 * time.Millisecond
	lookTimeout = 15 * time.Second
)

// Changes tells streams that something in their namespace has changed. It is safe for concurrent use.
type Changes struct {
	mu      sync.Mutex
	waiting map[string]chan struct{}
}

// Note wakes the streams of a namespace.
func (c *Changes) Note(namespace string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if changed := c.waiting[namespace]; changed != nil {
		close(changed)
		delete(c.waiting, namespace)
	}
}

func (c *Changes) next(namespace string) <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.waiting == nil {
		c.waiting = map[string]chan struct{}{}
	}
	if c.waiting[namespace] == nil {
		c.waiting[namespace] = make(chan struct{})
	}
	return c.waiting[namespace]
}

// Frame is one event. Body is the one of package tenant that goes with Type.
type Frame struct {
	Type string
	Body any
}

// Stream is a subscription. Its frames are those of Snapshot, and then those of Changes.
type Stream struct {
	Snapshot []Frame
	Changes  <-chan Frame
	// Context ends with the stream. Its cause is a refusal unless the subscriber left.
	Context context.Context
}

// A picture is what a caller has at one moment, by keys that sort a cluster ahead of its members and claims.
type picture map[string]Frame

// Subscribe follows a caller's clusters, or the one with a name, until ctx ends.
func (s *Service) Subscribe(ctx context.Context, caller Caller, name string) (*Stream, error) {
	namespace := api.Namespace(caller.DID)
	ctx, end := context.WithCancelCause(ctx)
	if !s.streams.Take(ctx, caller.DID, maxStreams) {
		end(refusal.Named(http.StatusTooManyRequests, "RateLimitExceeded", "an account has at most %d streams: close one", maxStreams))
		return nil, context.Cause(ctx)
	}
	if name != "" && api.CheckName(name) != nil {
		end(xrpc.Invalid("%v", api.CheckName(name)))
		return nil, context.Cause(ctx)
	}
	changed := s.Changes.next(namespace)
	seen, err := s.look(ctx, caller, name)
	if err == nil && name != "" && len(seen) == 0 {
		err = notFound(name)
	}
	if err != nil {
		end(err)
		return nil, err
	}
	frames := make(chan Frame, maxUnread)
	go func() { end(s.follow(ctx, caller, name, seen, changed, frames)) }()
	snapshot := append(differences(nil, seen, tenant.Mark{Snapshot: true}), Frame{tenant.InfoFrame, tenant.InfoEvent{Name: "SnapshotComplete"}})
	return &Stream{Snapshot: snapshot, Changes: frames, Context: ctx}, nil
}

func (s *Service) follow(ctx context.Context, caller Caller, name string, seen picture, changed <-chan struct{}, frames chan<- Frame) error {
	for expired := time.After(streamLife); ; time.Sleep(lookPause) {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-expired:
			return refusal.Named(http.StatusUnauthorized, "TokenExpired", "a stream lasts an hour: connect again")
		case <-changed:
		}
		changed = s.Changes.next(api.Namespace(caller.DID))
		now, err := s.look(ctx, caller, name)
		if err != nil {
			return unavailable("the clusters cannot be read now: connect again")
		}
		if err := push(frames, differences(seen, now, tenant.Mark{})); err != nil {
			return err
		}
		seen = now
	}
}

func push(to chan<- Frame, frames []Frame) error {
	for _, frame := range frames {
		select {
		case to <- frame:
		default:
			return refusal.Named(http.StatusTooManyRequests, "ConsumerTooSlow", "%d frames were not read: connect again", maxUnread)
		}
	}
	return nil
}

func (s *Service) look(ctx context.Context, caller Caller, name string) (picture, error) {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	clusters, err := s.list(ctx, caller)
	if err != nil {
		return nil, err
	}
	var claims api.NodeClaimList
	if err := s.Objects.List(ctx, &claims, client.InNamespace(api.Namespace(caller.DID))); err != nil {
		return nil, fmt.Errorf("list the NodeClaims: %w", err)
	}
	now := picture{}
	for _, c := range clusters {
		if name != "" && c.Name != name {
			continue
		}
		key := c.Name + " " + string(c.UID)
		now[key] = Frame{tenant.ClusterFrame, tenant.ClusterEvent{Cluster: showCluster(&c)}}
		for _, member := range kube.Members() {
			now[key+" member "+string(member)] = Frame{tenant.MemberFrame, showMember(&c, member)}
		}
		for _, claim := range claims.Items {
			if claim.Spec.ClusterRef.Name == c.Name {
				now[key+" node "+claim.Name] = Frame{tenant.ClaimFrame, showClaim(&claim)}
			}
		}
	}
	return now, nil
}

// differences returns the frames that lead from one picture to the next. What has gone comes first, so that it is not
// taken for a namesake.
func differences(before, now picture, mark tenant.Mark) (frames []Frame) {
	for _, key := range slices.Backward(slices.Sorted(maps.Keys(before))) {
		if _, stays := now[key]; !stays && before[key].Type != tenant.MemberFrame {
			frames = append(frames, before[key].marked(tenant.Mark{Deleted: true}))
		}
	}
	for _, key := range slices.Sorted(maps.Keys(now)) {
		if !reflect.DeepEqual(now[key], before[key]) {
			frames = append(frames, now[key].marked(mark))
		}
	}
	return frames
}

func (f Frame) marked(mark tenant.Mark) Frame {
	switch body := f.Body.(type) {
	case tenant.ClusterEvent:
		body.Mark = mark
		f.Body = body
	case tenant.MemberEvent:
		body.Mark = mark
		f.Body = body
	case tenant.ClaimEvent:
		body.Mark = mark
		f.Body = body
	}
	return f
}
