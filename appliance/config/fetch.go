package config

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/berth/berth/appliance/config/internal/userdata"
)

const fetchTimeout = 30 * time.Second

// ErrUnavailable marks a failure of Fetch that may pass: the server did not answer, or said that it is in trouble.
var ErrUnavailable = errors.New("the server is not available")

// Fetch gets up to MaxSize bytes from an http, https or file URL, or an absolute path. If nothing is there, the error
// wraps fs.ErrNotExist. Errors leave out the URL's user, password and query.
func Fetch(ctx context.Context, address string) ([]byte, error) {
	if filepath.IsAbs(address) {
		return fetchFile(ctx, address)
	}
	u, err := url.Parse(address)
	switch {
	case err == nil && u.Scheme == "file":
		// On Windows the path is /C:/folder.
		if path := strings.TrimPrefix(u.Path, "/"); filepath.IsAbs(path) {
			return fetchFile(ctx, path)
		}
		return fetchFile(ctx, u.Path)
	case err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https":
		return nil, errors.New("expected a URL that starts with http://, https:// or file://")
	}
	data, err := fetchWeb(ctx, address)
	if err != nil {
		return nil, fmt.Errorf("fetch %s: %w", userdata.Redact(address), err)
	}
	return data, nil
}

func fetchFile(ctx context.Context, path string) ([]byte, error) {
	// Opening a pipe or reading a terminal would wait for ever.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	// Some of the kernel's files pass for regular ones, and wait for news.
	defer context.AfterFunc(ctx, func() { file.Close() })()
	return readAll(file)
}

// Open is Fetch for a file of any size at an http or https URL. It gives up on a server that is silent for a while.
func Open(ctx context.Context, address string) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancel(ctx)
	silence := time.AfterFunc(fetchTimeout, cancel)
	body, err := openWeb(ctx, address)
	if silence.Stop(); err != nil {
		cancel()
		return nil, fmt.Errorf("fetch %s: %w", userdata.Redact(address), err)
	}
	return impatient{body, silence, cancel}, nil
}

type impatient struct {
	body    io.ReadCloser
	silence *time.Timer
	cancel  context.CancelFunc
}

func (i impatient) Read(into []byte) (int, error) {
	i.silence.Reset(fetchTimeout)
	defer i.silence.Stop()
	return i.body.Read(into)
}

func (i impatient) Close() error {
	defer i.cancel()
	return i.body.Close()
}

func fetchWeb(ctx context.Context, address string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	body, err := openWeb(ctx, address)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	data, err := readAll(body)
	if err != nil && !errors.Is(err, userdata.ErrTooLarge) {
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return data, err
}

func openWeb(ctx context.Context, address string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		// The outermost error repeats the whole URL.
		return nil, fmt.Errorf("%w: %w", ErrUnavailable, errors.Unwrap(err))
	}
	switch status := response.StatusCode; {
	case status == http.StatusNotFound:
		err = fmt.Errorf("%w (HTTP status 404)", fs.ErrNotExist)
	case status >= 500 || status == http.StatusTooManyRequests:
		err = fmt.Errorf("%w (HTTP status %d)", ErrUnavailable, status)
	case status >= 300:
		err = fmt.Errorf("%w (HTTP status %d)", fs.ErrPermission, status)
	default:
		return response.Body, nil
	}
	response.Body.Close()
	return nil, err
}

func readAll(r io.Reader) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if len(data) > MaxSize {
		return nil, userdata.ErrTooLarge
	}
	return data, err
}
