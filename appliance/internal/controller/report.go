package controller

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/time/rate"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

const (
	// A webhook may hang each write, or undo it, so they are bounded in time and in rate.
	writeTimeout    = 15 * time.Second
	writesPerSecond = 2
	writeBurst      = 64
	retryInterval   = 10 * time.Second
	// reminderInterval is how often a warning is repeated. The cluster keeps an Event for an hour.
	reminderInterval = 30 * time.Minute
)

// Report is what has become of an object in a tenant's cluster.
type Report struct {
	About core.ObjectReference
	// WriteStatus is nil if the object's status is right.
	WriteStatus func(context.Context) error
	Warnings    []Warning
}

// Warning is an Event, which `kubectl describe` shows.
type Warning struct{ Reason, Message string }

// A Reporter writes statuses and Events apart from the loop that serves the objects, so that a tenant's webhook delays nothing else.
type Reporter struct {
	client  kubernetes.Interface
	log     *slog.Logger
	limiter *rate.Limiter
	// latest holds the newest reports that are still to be reported.
	latest chan []Report
	// sent has the names of the Events that the last report wanted, and that exist.
	sent map[string]bool
}

// NewReporter returns one that writes nothing until Run.
func NewReporter(client kubernetes.Interface, log *slog.Logger) *Reporter {
	return &Reporter{client: client, log: log, limiter: rate.NewLimiter(writesPerSecond, writeBurst), latest: make(chan []Report, 1)}
}

// Offer never blocks, as long as it has one caller.
func (r *Reporter) Offer(reports []Report) {
	select {
	case <-r.latest:
	default:
	}
	r.latest <- reports
}

// Run writes the newest reports until ctx ends.
func (r *Reporter) Run(ctx context.Context) {
	var reports []Report
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case reports = <-r.latest:
		case <-retry:
		}
		err := r.report(ctx, reports)
		if err != nil && retry == nil && ctx.Err() == nil {
			r.log.Warn("cannot write the status or an Event of a cluster's object; retrying", "err", err)
		}
		if retry = nil; err != nil {
			retry = time.After(retryInterval)
		}
	}
}

// report goes on after a failure, and returns the last.
func (r *Reporter) report(ctx context.Context, reports []Report) (failure error) {
	write := func(in core.ObjectReference, do func(context.Context) error) bool {
		err := r.limiter.Wait(ctx)
		if err == nil {
			ctx, cancel := context.WithTimeout(ctx, writeTimeout)
			defer cancel()
			err = do(ctx)
		}
		if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsAlreadyExists(err) {
			failure = fmt.Errorf("%s/%s: %w", in.Namespace, in.Name, err)
			return false
		}
		return true
	}
	for _, o := range reports {
		if o.WriteStatus != nil {
			write(o.About, o.WriteStatus)
		}
	}
	sent, period := map[string]bool{}, time.Now().Truncate(reminderInterval).Unix()
	for _, o := range reports {
		for _, warning := range o.Warnings {
			sum := sha256.Sum256([]byte(warning.Message))
			name := fmt.Sprintf("berth-%s.%x.%d", o.About.UID, sum[:4], period)
			sent[name] = r.sent[name] || write(o.About, func(ctx context.Context) error { return r.warn(ctx, name, o.About, warning) })
		}
	}
	r.sent = sent
	return failure
}

// warn puts a warning where `kubectl describe` shows it.
func (r *Reporter) warn(ctx context.Context, name string, in core.ObjectReference, warning Warning) error {
	now := metav1.Now()
	_, err := r.client.CoreV1().Events(in.Namespace).Create(ctx, &core.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: name},
		InvolvedObject: in,
		Type:           core.EventTypeWarning, Reason: warning.Reason, Message: warning.Message,
		Source: core.EventSource{Component: "berth"}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	return err
}
