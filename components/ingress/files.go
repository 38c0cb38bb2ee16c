package ingress

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/berth/berth/internal/bounded"
)

// rereadInterval is how long a certificate from files is served before they are read again.
const rereadInterval = time.Second

// longestNotice is how long before its end a certificate gives an alert at the most.
const longestNotice = 30 * 24 * time.Hour

// files serves one name's certificate from the operator's files.
type files struct {
	cert, key string
	host      string
	log       *slog.Logger

	mu      sync.Mutex
	current *tls.Certificate
	readAt  time.Time
	failing bool
}

func (f *files) certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.readAt) < rereadInterval {
		return f.current, nil
	}
	next, err := f.read()
	switch {
	case err == nil:
		f.current = next
	case f.current == nil:
		return nil, err
	case !f.failing:
		// A renewal replaces the two files one after the other.
		f.log.Warn("cannot reload a certificate from its files; still serving the previous one", "err", err)
	}
	f.readAt, f.failing = time.Now(), err != nil
	return f.current, nil
}

func (f *files) keep(ctx context.Context) { <-ctx.Done() }

func (f *files) tried() <-chan struct{} {
	always := make(chan struct{})
	close(always)
	return always
}

func (f *files) problem() error {
	_, err := f.certificate(nil)
	return err
}

// alert waits for the last tenth of a certificate's life, by when any tool that renews it has done so.
func (f *files) alert() string {
	current, err := f.certificate(nil)
	if err != nil {
		return fmt.Sprintf("a certificate cannot be served: %v", err)
	}
	if leaf := current.Leaf; time.Until(leaf.NotAfter) < min(leaf.NotAfter.Sub(leaf.NotBefore)/10, longestNotice) {
		return fmt.Sprintf("the certificate in %s is valid only until %s: renew it", f.cert, leaf.NotAfter.UTC().Format(time.RFC3339))
	}
	return ""
}

func (f *files) read() (*tls.Certificate, error) {
	cert, errCert := bounded.File(f.cert)
	key, errKey := bounded.File(f.key)
	if err := errors.Join(errCert, errKey); err != nil {
		return nil, err
	}
	mark := []byte("\uFEFF")
	pair, err := tls.X509KeyPair(bytes.TrimPrefix(cert, mark), bytes.TrimPrefix(key, mark))
	if err != nil {
		return nil, fmt.Errorf("read %s and %s as PEM: %w", f.cert, f.key, err)
	}
	if err := pair.Leaf.VerifyHostname(f.host); err != nil {
		return nil, fmt.Errorf("%s: %w", f.cert, err)
	}
	if end := pair.Leaf.NotAfter; time.Now().After(end) {
		return nil, fmt.Errorf("%s expired on %s: renew it", f.cert, end.Format(time.DateOnly))
	}
	return &pair, nil
}
