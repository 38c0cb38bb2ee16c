//go:build linux

package ingress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
	"github.com/berth/berth/appliance/internal/records"
)

const (
	proofPrefix   = "_berth."
	lookupTimeout = 5 * time.Second
	// A proof that was found is looked for again after proofInterval, and a host that was refused is tried again after hostRetry.
	proofInterval = 10 * time.Minute
	hostRetry     = 10 * time.Second
)

// Records says which instance has each host name.
type Records interface {
	Hosts(ctx context.Context, instance string) ([]records.Host, error)
	TakeHost(ctx context.Context, instance string, host records.Host) (bool, error)
	DropHost(ctx context.Context, instance, host string) error
}

// hosts decides which names outside its zone a cluster gets, and keeps the records of all that it has. Only one goroutine uses it.
type hosts struct {
	*Options
	instance, account string
	zone              routes.Zone
	// held is nil until the records have been read. Its values say whether a name has a certificate of its own.
	held   map[string]bool
	proofs map[string]proof
}

type proof struct {
	err error
	at  time.Time
}

// grant returns nil for each host that the cluster has, and for the others why not.
func (h *hosts) grant(ctx context.Context, wanted []string) (map[string]error, error) {
	if h.held == nil {
		recorded, err := h.Records.Hosts(ctx, h.instance)
		if err != nil {
			return nil, err
		}
		h.held = map[string]bool{}
		for _, host := range recorded {
			h.held[host.Name] = host.OwnCertificate
		}
	}
	verdicts, proofs := map[string]error{}, map[string]proof{}
	for _, host := range wanted {
		if verdicts[host] = h.check(ctx, host, proofs); verdicts[host] != nil {
			continue
		}
		if taken, err := h.take(ctx, records.Host{Name: host, OwnCertificate: h.held[host]}); err != nil {
			return nil, err
		} else if !taken {
			verdicts[host] = fmt.Errorf("%s belongs to another cluster, so its rule is not served: choose another name, or remove it there", host)
		}
	}
	h.proofs = proofs
	return verdicts, nil
}

func (h *hosts) check(ctx context.Context, host string, proofs map[string]proof) error {
	below, err := h.zone.CheckHost(host, h.account != "")
	switch {
	case err != nil:
		return err
	case slices.Contains(h.Reserved(), host):
		return fmt.Errorf("%s is a name of the appliance itself: choose another", host)
	case below:
		return nil
	case !h.Domain.TakesOtherNames():
		return fmt.Errorf("%s cannot be served, since a dispatcher carries only the names below %s", host, h.zone.Domain)
	case h.account == "":
		return nil
	}
	last := h.proofs[host]
	if age := time.Since(last.at); age > proofInterval || last.err != nil && age > hostRetry {
		last = proof{h.prove(ctx, host), time.Now()}
	}
	proofs[host] = last
	return last.err
}

// prove looks for the account's TXT record at a host and at each domain above it. A name server that fails takes no name away.
func (h *hosts) prove(ctx context.Context, host string) error {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	value, failed := "berth="+api.Namespace(h.account), false
	for domain := host; strings.Contains(domain, "."); _, domain, _ = strings.Cut(domain, ".") {
		found, err := h.LookupTXT(ctx, proofPrefix+domain+".")
		if slices.Contains(found, value) {
			return nil
		}
		if answer, ok := errors.AsType[*net.DNSError](err); err != nil && (!ok || !answer.IsNotFound) {
			failed = true
		}
	}
	if _, held := h.held[host]; held && failed {
		return nil
	}
	return fmt.Errorf("%s is not served until you prove that it is yours: add the TXT record %s%[1]s with the value %[3]s, or the same for a domain above it", host, proofPrefix, value)
}

func (h *hosts) take(ctx context.Context, host records.Host) (bool, error) {
	if own, held := h.held[host.Name]; held && own == host.OwnCertificate {
		return true, nil
	}
	taken, err := h.Records.TakeHost(ctx, h.instance, host)
	if taken {
		h.held[host.Name] = host.OwnCertificate
	}
	return taken, err
}

// record makes the records those of a plan, so that the cluster keeps its names while it sleeps or is stopped.
func (h *hosts) record(ctx context.Context, plan routes.Plan) (errs error) {
	served := map[string]bool{}
	for label, site := range plan.Sites {
		served[h.zone.Host(label)] = true
		_, err := h.take(ctx, records.Host{Name: h.zone.Host(label), OwnCertificate: site.Certificate != nil})
		errs = errors.Join(errs, err)
	}
	for host := range h.held {
		if served[host] {
			continue
		}
		if err := h.Records.DropHost(ctx, h.instance, host); err != nil {
			errs = errors.Join(errs, err)
		} else {
			delete(h.held, host)
		}
	}
	return errs
}
