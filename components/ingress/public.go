package ingress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/tcpmss"
)

// Public describes an origin that leads to this machine.
type Public struct {
	URL string
	// Listen is the address behind URL. Empty means URL's port on every address.
	Listen string
	// CertFile and KeyFile hold the certificate, or else it comes from ACMEDirectory.
	CertFile, KeyFile string
	ACMEDirectory     string
}

// Check returns an error if the description cannot work, whatever the machine.
func (p Public) Check() error {
	_, _, err := p.hostPort()
	switch {
	case err != nil:
		return err
	case (p.CertFile == "") != (p.KeyFile == ""):
		return errors.New("certFile and keyFile go together: give both")
	case (p.CertFile == "") == (p.ACMEDirectory == ""):
		return errors.New("give either certFile and keyFile, or an acmeDirectory whose terms you accept, such as https://acme-v02.api.letsencrypt.org/directory")
	case p.ACMEDirectory != "" && !strings.HasPrefix(p.ACMEDirectory, "https://"):
		return fmt.Errorf("acmeDirectory %.80q does not start with https://", p.ACMEDirectory)
	}
	return nil
}

func (p Public) hostPort() (host, port string, err error) {
	u, err := url.Parse(strings.ToLower(p.URL))
	if err == nil && u.Scheme == "https" && strings.TrimSuffix(u.String(), "/") == "https://"+u.Host {
		named, _ := regexp.MatchString(`^([a-z0-9-]{1,63}\.)+[a-z][a-z0-9-]*$`, u.Hostname())
		if port, err := strconv.ParseUint(cmp.Or(u.Port(), "443"), 10, 16); named && err == nil && port != 0 {
			return u.Hostname(), fmt.Sprint(port), nil
		}
	}
	return "", "", errors.New("url is not an https origin with a DNS name and no path: write it like https://market.example.org")
}

// Fronts are a machine's public listeners. Each is open while it has a site.
type Fronts struct {
	vault vault.Vault
	log   *slog.Logger
	// sources has a key for the source of each site that has started and is not closed.
	sources sync.Map

	mu          sync.Mutex
	open        map[string]*sharedFront
	authorities map[string]*authority
}

type sharedFront struct {
	*Front
	users int
}

// NewFronts returns fronts that keep what they get by ACME in a vault.
func NewFronts(secrets vault.Vault, log *slog.Logger) *Fronts {
	return &Fronts{vault: secrets, log: log, open: map[string]*sharedFront{}, authorities: map[string]*authority{}}
}

// Open returns the site of an origin once it has a good certificate.
func (f *Fronts) Open(ctx context.Context, p Public) (*Site, error) { return f.openBelow(ctx, p, "") }

// Hold is Open that does not wait for the certificate, and keeps trying for one. If p names no source, own is the site's.
func (f *Fronts) Hold(p Public, own Certificate) (*Site, error) {
	host, _, err := p.hostPort()
	site := &Site{certificate: own}
	if p != (Public{URL: p.URL, Listen: p.Listen}) {
		site, err = f.certified(p, host, nil), p.Check()
	}
	if err == nil {
		err = f.hold(p, "", site)
	}
	if err != nil {
		return nil, err
	} else if site.source != nil {
		f.start(site)
	}
	return site, nil
}

// openBelow opens the name that is prefix and then p's.
func (f *Fronts) openBelow(ctx context.Context, p Public, prefix string) (*Site, error) {
	if err := p.Check(); err != nil {
		return nil, err
	}
	host, _, _ := p.hostPort()
	site := f.certified(p, prefix+host, nil)
	if err := f.hold(p, prefix, site); err != nil {
		return nil, err
	}
	return f.start(site).await(ctx)
}

// hold gives a site the name that is prefix and then p's, on p's listener.
func (f *Fronts) hold(p Public, prefix string, site *Site) error {
	front, leave, err := f.use(p)
	if err != nil {
		return err
	}
	host, port, _ := p.hostPort()
	if err := front.hold(prefix+host, port, site); err != nil {
		leave()
		return err
	}
	site.onClose(leave)
	return nil
}

func (p Public) address() string {
	_, port, _ := p.hostPort()
	return cmp.Or(p.Listen, ":"+port)
}

// TryListen returns an error if p's address could not be listened on once these fronts are closed.
func (f *Fronts) TryListen(p Public) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	host, port, _ := net.SplitHostPort(p.address())
	for address := range f.open {
		if strings.HasSuffix(address, ":"+port) {
			port = "0"
		}
	}
	listener, err := p.listen(net.JoinHostPort(host, port))
	if err != nil {
		return err
	}
	return listener.Close()
}

func (p Public) listen(address string) (net.Listener, error) {
	listener, err := tcpmss.Listen(address)
	if err != nil {
		return nil, fmt.Errorf("open the port of %s: %w; stop the program that has it, or set listen", p.URL, err)
	}
	return listener, nil
}

// use keeps the front on p's address open until leave is called.
func (f *Fronts) use(p Public) (_ *Front, leave func(), err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	address := p.address()
	front := f.open[address]
	if front == nil {
		listener, err := p.listen(address)
		if err != nil {
			return nil, nil, err
		}
		front = &sharedFront{Front: NewFront(listener, f.log)}
		f.open[address] = front
	}
	front.users++
	return front.Front, sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		if front.users--; front.users == 0 {
			delete(f.open, address)
			front.Close()
		}
	}), nil
}

// certified returns a site whose certificate for a name comes from where p says. tenant is nil for the operator's own.
func (f *Fronts) certified(p Public, host string, tenant *tenancy) *Site {
	var from source = &files{cert: p.CertFile, key: p.KeyFile, host: host, log: f.log}
	if p.ACMEDirectory != "" {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.authorities[p.ACMEDirectory] == nil {
			f.authorities[p.ACMEDirectory] = newAuthority(p.ACMEDirectory, f.vault, f.log)
		}
		from = &keeper{authority: f.authorities[p.ACMEDirectory], host: host, tenant: tenant, first: make(chan struct{})}
	}
	return &Site{certificate: from.certificate, source: from}
}

// start looks after a site's certificate until the site is closed. The site must have its name, since an authority calls there.
func (f *Fronts) start(s *Site) *Site {
	ctx, stop := context.WithCancel(context.Background())
	var keeping sync.WaitGroup
	keeping.Go(func() { s.source.keep(ctx) })
	f.sources.Store(s.source, true)
	s.onClose(func() {
		stop()
		keeping.Wait()
		f.sources.Delete(s.source)
	})
	return s
}

// maxAlerts keeps one cause, such as a closed port, from filling the status with every name.
const maxAlerts = 5

// Alerts tell the operator which certificates are missing, or are running out and not being renewed.
func (f *Fronts) Alerts() (alerts []string) {
	for s := range f.sources.Range {
		if alert := s.(source).alert(); alert != "" {
			alerts = append(alerts, alert)
		}
	}
	slices.Sort(alerts)
	if alerts = slices.Compact(alerts); len(alerts) > maxAlerts {
		alerts = append(alerts[:maxAlerts], fmt.Sprintf("%d more certificates have a problem: the daemon's log names them", len(alerts)-maxAlerts))
	}
	return alerts
}
