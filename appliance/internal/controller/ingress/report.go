package ingress

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/time/rate"
	core "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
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

// A reporter tells Ingresses what has become of them.
type reporter struct {
	client  kubernetes.Interface
	log     *slog.Logger
	limiter *rate.Limiter
	// latest holds the newest outcomes that are still to be reported.
	latest chan []routes.Outcome
	// sent has the names of the Events that the last report wanted, and that exist.
	sent map[string]bool
}

func newReporter(client kubernetes.Interface, log *slog.Logger) *reporter {
	return &reporter{client: client, log: log, limiter: rate.NewLimiter(writesPerSecond, writeBurst), latest: make(chan []routes.Outcome, 1)}
}

// offer never blocks, as long as it has one caller.
func (r *reporter) offer(outcomes []routes.Outcome) {
	select {
	case <-r.latest:
	default:
	}
	r.latest <- outcomes
}

func (r *reporter) run(ctx context.Context) {
	var outcomes []routes.Outcome
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case outcomes = <-r.latest:
		case <-retry:
		}
		err := r.report(ctx, outcomes)
		if err != nil && retry == nil && ctx.Err() == nil {
			r.log.Warn("cannot write the status or an Event of an Ingress; retrying", "err", err)
		}
		if retry = nil; err != nil {
			retry = time.After(retryInterval)
		}
	}
}

// report goes on after a failure, and returns the last.
func (r *reporter) report(ctx context.Context, outcomes []routes.Outcome) (failure error) {
	write := func(in *networking.Ingress, do func(context.Context) error) bool {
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
	for _, o := range outcomes {
		if !equality.Semantic.DeepEqual(o.Addresses, o.Ingress.Status.LoadBalancer.Ingress) {
			write(o.Ingress, func(ctx context.Context) error { return r.writeAddresses(ctx, o) })
		}
	}
	sent, period := map[string]bool{}, time.Now().Truncate(reminderInterval).Unix()
	for _, o := range outcomes {
		for _, warning := range o.Warnings {
			sum := sha256.Sum256([]byte(warning.Message))
			name := fmt.Sprintf("berth-%s.%x.%d", o.Ingress.UID, sum[:4], period)
			sent[name] = r.sent[name] || write(o.Ingress, func(ctx context.Context) error { return r.warn(ctx, name, o.Ingress, warning) })
		}
	}
	r.sent = sent
	return failure
}

func (r *reporter) writeAddresses(ctx context.Context, o routes.Outcome) error {
	addresses, _ := json.Marshal(o.Addresses) // nothing in it can fail
	patch := fmt.Appendf(nil, `{"status":{"loadBalancer":{"ingress":%s}}}`, addresses)
	_, err := r.client.NetworkingV1().Ingresses(o.Ingress.Namespace).Patch(ctx, o.Ingress.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	return err
}

// warn puts a warning where `kubectl describe` shows it.
func (r *reporter) warn(ctx context.Context, name string, in *networking.Ingress, warning routes.Warning) error {
	now := metav1.Now()
	_, err := r.client.CoreV1().Events(in.Namespace).Create(ctx, &core.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: name},
		InvolvedObject: core.ObjectReference{APIVersion: networking.SchemeGroupVersion.String(), Kind: "Ingress", Namespace: in.Namespace, Name: in.Name, UID: in.UID},
		Type:           core.EventTypeWarning, Reason: warning.Reason, Message: warning.Message,
		Source: core.EventSource{Component: "berth"}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	return err
}
