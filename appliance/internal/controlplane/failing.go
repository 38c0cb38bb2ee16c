//go:build linux

package controlplane

import (
	"context"
	"errors"
	"time"

	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/components/kube"
)

// This file is for a cluster whose controllers keep failing. One of its objects may be the cause, which only the tenant can
// remove, so its apiserver serves without them.

// failingRetry is the pause between the starts of such a controller.
const failingRetry = 30 * time.Second

// A controllerError says why a controller did not become ready.
type controllerError struct {
	error
	member kube.Member
}

func (e controllerError) Unwrap() error { return e.error }

// noteFailedStart remembers a start that failed for a controller alone. A new cluster has no objects to blame, so its start just fails.
func (h *Health) noteFailedStart(err error) {
	if failed, ok := errors.AsType[controllerError](err); ok && h.in.record.Bootstrapped && h.in.active.alive(kube.APIServer) {
		h.in.log().Error("serving without a controller that does not start", "process", failed.member, "err", err)
		h.Crashes.Add(lifecycle.Crash{At: time.Now(), Member: string(failed.member), Cause: lifecycle.FailedToStart})
	}
}

// judgeControllers decides whether the cluster waits for them. No start may be in progress.
func (h *Health) judgeControllers() {
	h.in.active.controllersFailing = h.in.record.Bootstrapped && h.Crashes.FailingController(time.Now()) != ""
}

// retryFailingControllers does not wait until they are ready.
func (h *Health) retryFailingControllers(ctx context.Context, spec Spec) {
	s := h.in.active
	if !s.controllersFailing || s.controllersMoved || len(s.running()) == len(kube.Members()) || time.Until(h.retryAt) > 0 {
		return
	}
	h.retryAt = time.Now().Add(failingRetry)
	l := &launcher{in: h.in, slot: s, spec: spec, cfg: h.in.Configured(), lowMemory: h.lowMemory}
	if err := l.startMissing(ctx, controllers()...); err != nil {
		h.in.log().Error("cannot start a controller again", "err", err)
	}
}
