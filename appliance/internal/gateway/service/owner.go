//go:build linux

package service

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/internal/bounded"
	"github.com/berth/berth/internal/refusal"
)

// These bound what is read from an account's clusters, whose owner decides what they answer.
const (
	maxAnswer = 8 << 20
	maxVisits = 8
)

// asOwner returns a client for a Ready cluster of the caller's. It lasts as long as ctx.
func (s *Service) asOwner(ctx context.Context, caller Caller, name string) (kubernetes.Interface, error) {
	if err := s.CheckDeny(ctx, caller.DID); err != nil {
		return nil, err
	}
	c, err := s.find(ctx, caller, name)
	if err == nil {
		err = serving(c)
	}
	if err != nil {
		return nil, err
	}
	if !s.visits.Take(ctx, caller.DID, maxVisits) {
		return nil, refusal.Named(http.StatusTooManyRequests, "RateLimitExceeded", "an account has at most %d calls into its clusters at a time: wait for one", maxVisits)
	}
	cfg, err := s.Clusters.AsOwner(c)
	if err != nil {
		return nil, err
	}
	// client-go would keep a transport for each certificate, and follow an aggregated API's redirect from this host.
	secure, err := rest.TLSConfigFor(cfg)
	if err != nil {
		return nil, fmt.Errorf("use the owner's credential: %w", err)
	}
	transport := &http.Transport{TLSClientConfig: secure}
	context.AfterFunc(ctx, transport.CloseIdleConnections)
	return kubernetes.NewForConfigAndClient(cfg, &http.Client{
		Transport:     bounded.Transport{RoundTripper: transport, Max: maxAnswer},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	})
}

// relay passes on what an apiserver said, and leaves any other error as it is.
func relay(err error) error {
	answer, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		return err
	}
	code := int(answer.ErrStatus.Code)
	if code < http.StatusBadRequest || code > 599 {
		code = http.StatusBadGateway
	}
	return refusal.Named(code, "KubernetesError", "%.4000s", answer.ErrStatus.Message)
}
