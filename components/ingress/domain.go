package ingress

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"

	"github.com/berth/berth/components/link"
)

const (
	// maxLabel is the length of the longest label of a DNS name.
	maxLabel = 63
	// maxAstray bounds the connections to names that have no site.
	maxAstray = 64
)

// Domain is a name and the names one label below it, on one port. It is safe for concurrent use.
type Domain struct {
	// Name is the host of the domain's own origin, and Port the one that clients dial.
	Name, Port string

	fronts  *Fronts
	public  Public
	front   *Front
	leave   func()
	carrier *carrier // nil unless a dispatcher brings the connections
	// lastOrder is how the newest try for a tenant's certificate ended.
	lastOrder atomic.Pointer[error]
}

// Tenant is what the sites of one tenant have in common.
type Tenant struct {
	Connections *Limit
	Orders      *Budget
	// Certificates is the path of the one secret in the vault that has their certificates.
	Certificates string
	// Failed is called when a site's Err may have become another error. It must not block.
	Failed func()
}

type tenancy struct {
	Tenant
	// unreachable says why an authority would call in vain.
	unreachable func() error
	lastOrder   *atomic.Pointer[error]
}

// CheckDomain is Check for a description that is to have names below it.
func (p Public) CheckDomain() error {
	if host, _, _ := p.hostPort(); len(host) > maxName-maxLabel-1 {
		return fmt.Errorf("url leaves no room for names below it: keep its host to %d characters", maxName-maxLabel-1)
	}
	return p.Check()
}

// CheckFiles returns an error if there are certificate files, and they do not serve a whole domain now.
func (p Public) CheckFiles() error {
	if p.CertFile == "" {
		return nil
	}
	host, _, _ := p.hostPort()
	for _, name := range []string{host, "*." + host} {
		if _, err := (&files{cert: p.CertFile, key: p.KeyFile, host: name}).read(); err != nil {
			return err
		}
	}
	return nil
}

// OpenDomain listens for a domain until it is closed.
func (f *Fronts) OpenDomain(p Public) (*Domain, error) { return f.openDomain(p, true) }

// CarryDomain is OpenDomain for one whose connections a dispatcher passes on unopened. It listens here only if p.Listen is set.
// It does not wait for the dispatcher, and asks again whenever the link breaks.
func (f *Fronts) CarryDomain(p Public, node link.Link, dispatcher link.Peer) (*Domain, error) {
	d, err := f.openDomain(p, p.Listen != "")
	if err == nil {
		d.carrier = startCarrier(node, dispatcher, d.Origin(""), d.front.sort, f.log)
	}
	return d, err
}

func (f *Fronts) openDomain(p Public, listen bool) (_ *Domain, err error) {
	if err := p.CheckDomain(); err != nil {
		return nil, err
	}
	d := &Domain{fronts: f, public: p}
	d.Name, d.Port, _ = p.hostPort()
	if !listen {
		d.front = NewFront(nil, f.log)
		d.leave = d.front.Close
	} else if d.front, d.leave, err = f.use(p); err != nil {
		return nil, err
	}
	return d, nil
}

// Close gives the port up. The domain's sites are for their holders to close.
func (d *Domain) Close() {
	if d.carrier != nil {
		d.carrier.stop()
	}
	d.leave()
}

// Host returns the name of a label, or for none the domain's own.
func (d *Domain) Host(label string) string { return strings.TrimPrefix(label+"."+d.Name, ".") }

// Origin returns the https origin of Host.
func (d *Domain) Origin(label string) string { return origin(d.Host(label), d.Port) }

func (d *Domain) unreachable() error {
	if d.carrier == nil {
		return nil
	}
	return d.carrier.problem()
}

// Err says what keeps the domain from working.
func (d *Domain) Err() error {
	return errors.Join(d.unreachable(), d.public.CheckFiles(), *cmp.Or(d.lastOrder.Load(), new(error)))
}

// Open returns the site of the domain's own name, once that can be reached and has a good certificate.
func (d *Domain) Open(ctx context.Context) (*Site, error) {
	if d.carrier != nil {
		select {
		case <-d.carrier.tried:
		case <-ctx.Done():
		}
	}
	if err := d.unreachable(); err != nil {
		return nil, err
	}
	site := d.fronts.certified(d.public, d.Name, nil)
	if err := d.front.hold(d.Name, d.Port, site); err != nil {
		return nil, err
	}
	return d.fronts.start(site).await(ctx)
}

// Add returns a tenant's site. It does not wait for the certificate, and keeps trying for one.
func (d *Domain) Add(label string, tenant Tenant, handler http.Handler) (*Site, error) {
	return d.AddHost(d.Host(label), tenant, nil, handler)
}

// TakesOtherNames reports whether connections for names outside the domain can arrive.
func (d *Domain) TakesOtherNames() bool { return d.carrier == nil || d.public.Listen != "" }

// AddHost is Add for any name. If own is set, the certificate comes from there.
func (d *Domain) AddHost(host string, tenant Tenant, own Certificate, handler http.Handler) (*Site, error) {
	site := &Site{certificate: own}
	if own == nil && d.public.ACMEDirectory == "" && !strings.HasSuffix(host, "."+d.Name) {
		return nil, errors.New("it has no certificate, and this appliance orders none: name a Secret for it under tls")
	} else if own == nil {
		site = d.fronts.certified(d.public, host, &tenancy{tenant, d.unreachable, &d.lastOrder})
	}
	site.limit = tenant.Connections
	site.Serve(handler)
	if err := d.front.hold(host, d.Port, site); err != nil {
		return nil, err
	}
	if own == nil {
		d.fronts.start(site)
	}
	return site, nil
}

// Pass hands take the connections for a label with their TLS unopened, until the result is closed. take must close each.
func (d *Domain) Pass(label string, limit *Limit, take func(net.Conn)) (*Site, error) {
	site := &Site{take: take, limit: limit}
	if err := d.front.hold(d.Host(label), d.Port, site); err != nil {
		return nil, err
	}
	return site, nil
}

// Otherwise lets handler answer for the labels that match and have no site, if there is a wildcard certificate to do so with.
func (d *Domain) Otherwise(match func(label string) bool, handler http.Handler) error {
	if d.public.CertFile == "" {
		return nil
	}
	wildcard := d.fronts.certified(d.public, d.Host("*"), nil).certificate
	site := &Site{limit: NewLimit(maxAstray), certificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if label, _, _ := strings.Cut(hello.ServerName, "."); !match(label) {
			return nil, nil
		}
		return wildcard(hello)
	}}
	site.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// The name may get a site, whose limit this connection would escape.
		w.Header().Set("Connection", "close")
		handler.ServeHTTP(w, r)
	}))
	return d.front.hold(d.Host("*"), d.Port, site)
}
