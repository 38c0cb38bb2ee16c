package ingress

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/acme"

	"github.com/berth/berth/internal/sleep"
)

const (
	// retryInterval is short, since it is the authority's backoff that paces the orders.
	retryInterval = 2 * time.Second
	// lookInterval bounds a wait for a renewal, because the clock may be set meanwhile.
	lookInterval = time.Hour
	storeTimeout = 10 * time.Second
	// maxHandshakeWait is how long a visitor is held for a name's first certificate.
	maxHandshakeWait = 25 * time.Second
)

// A keeper gets one name's certificate from an authority, and renews it after two thirds of its life.
// No visitor can make it order anything.
type keeper struct {
	*authority
	host   string
	tenant *tenancy // nil for the operator's own name

	current, challenge atomic.Pointer[tls.Certificate]
	failure            atomic.Pointer[error]
	first              chan struct{}
	// loaded is true once the vault has been read.
	loaded bool
}

func (k *keeper) tried() <-chan struct{} { return k.first }

func (k *keeper) good() *tls.Certificate {
	if current := k.current.Load(); current != nil && time.Now().Before(current.Leaf.NotAfter) {
		return current
	}
	return nil
}

func (k *keeper) problem() error {
	if failure := k.failure.Load(); failure != nil && k.good() == nil {
		return k.shown(*failure)
	}
	return nil
}

func (k *keeper) alert() string {
	failure := k.failure.Load()
	if failure == nil || *failure == nil || errors.As(*failure, new(spent)) {
		return ""
	}
	if good := k.good(); good != nil {
		return fmt.Sprintf("the certificate of %s expires at %s, and its renewal failed: %v", k.host, good.Leaf.NotAfter.UTC().Format(time.RFC3339), *failure)
	}
	return fmt.Sprintf("%s has no certificate: %v", k.host, *failure)
}

func (k *keeper) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if slices.Equal(hello.SupportedProtos, []string{acme.ALPNProto}) {
		return k.challenge.Load(), nil
	}
	select {
	case <-k.first:
	case <-time.After(maxHandshakeWait):
	}
	if good := k.good(); good != nil {
		return good, nil
	}
	return nil, errors.New(k.host + " has no certificate")
}

func (k *keeper) keep(ctx context.Context) {
	settle := sync.OnceFunc(func() { close(k.first) })
	defer settle()
	for said := ""; ; {
		err := k.load(ctx)
		if k.good() != nil {
			settle()
		}
		if err == nil && k.due() <= 0 {
			err = k.renew(ctx)
		}
		if ctx.Err() != nil {
			return
		}
		k.failure.Store(&err)
		settle()
		if err != nil && err.Error() != said {
			said = err.Error()
			k.log.Warn("cannot get a certificate; retrying", "name", k.host, "err", err)
			if k.tenant != nil {
				k.tenant.Failed()
			}
		}
		if !sleep.For(ctx, min(max(k.due(), retryInterval), lookInterval)) {
			return
		}
	}
}

// shown keeps from a tenant what is not their doing, since that may name the operator's files and servers.
func (k *keeper) shown(err error) error {
	if err == nil || k.tenant == nil || errors.As(err, new(spent)) {
		return err
	}
	return errors.New("no certificate has been issued yet: Berth keeps trying, and its operator can see the cause")
}

func (k *keeper) load(ctx context.Context) error {
	if k.loaded {
		return nil
	}
	stored, err := k.authority.load(ctx, k.host, k.tenant)
	k.current.Store(stored)
	k.loaded = err == nil
	return err
}

// due returns how long it is until a certificate should be ordered.
func (k *keeper) due() time.Duration {
	good := k.good()
	if good == nil {
		return 0
	}
	return time.Until(good.Leaf.NotAfter) - good.Leaf.NotAfter.Sub(good.Leaf.NotBefore)/3
}

func (k *keeper) renew(ctx context.Context) error {
	past, err := k.backoff.permit(ctx, k.host, time.Now())
	if err != nil {
		return err
	}
	refund, err := k.permit()
	if err != nil {
		return err
	}
	validated := false
	fail := func(cause error) error {
		latest := past.after(cause, validated, time.Now())
		k.backoff.record(ctx, k.host, latest)
		return latest
	}
	text, err := k.order(ctx, k.host, func(challenge *tls.Certificate) {
		if k.challenge.Store(challenge); challenge != nil {
			// The authority counts a failure also if this process is gone before the answer.
			validated = true
			_ = fail(errors.New("the last order was interrupted"))
		}
	})
	issued := usable(text)
	if validated = validated || err == nil; err == nil && issued == nil {
		err = errors.New("the certificate that the authority issued is not valid now: check this machine's clock")
	}
	if k.tenant != nil && ctx.Err() == nil {
		k.tenant.lastOrder.Store(new(orderError(k.host, err)))
	}
	if err != nil {
		// An order that was broken off may have been filled.
		if ctx.Err() == nil {
			refund()
			err = fail(err)
		}
		return err
	}
	if k.current.Store(issued); k.due() <= 0 {
		// Otherwise one order would follow another without a pause.
		_ = fail(errors.New("a new certificate is due for renewal already: check this machine's clock"))
	} else {
		k.backoff.record(ctx, k.host, failures{})
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storeTimeout)
	defer cancel()
	if err := k.store(ctx, k.host, k.tenant, text); err != nil {
		k.log.Warn("cannot store a certificate; a new one will be ordered at the next start", "name", k.host, "err", err)
	}
	return nil
}

func orderError(host string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("the newest order of a certificate, for %s, failed: %w", host, err)
}

// permit says whether an order may be placed now. Only a tenant's new names come out of a budget.
func (k *keeper) permit() (refund func(), err error) {
	if k.tenant == nil {
		return func() {}, nil
	}
	if err := k.tenant.unreachable(); err != nil {
		return nil, fmt.Errorf("the name cannot be reached: %w", err)
	}
	if k.good() != nil {
		return func() {}, nil
	}
	return k.tenant.Orders.spend(time.Now())
}
