package userdata

import (
	"bytes"
	"strings"
)

// A form is one of the formats that cloud-init takes.
type form int

const (
	unmarked form = iota // neither a first line nor a type says what it is
	cloudConfig
	jsonPatch
	mimeMessage
	archive
	include
	template
	script  // code of any kind
	foreign // a declared type that is not cloud-init's
)

// formOf tells a form by its first line. Like cloud-init, it overlooks leading blank lines and letter case.
func formOf(text []byte) form {
	text = bytes.TrimSpace(text)
	start := strings.ToLower(string(text[:min(len(text), 4096)]))
	starts := func(prefix string) bool { return strings.HasPrefix(start, prefix) }
	switch {
	case starts("#cloud-config-archive"):
		return archive
	case starts("#cloud-config-jsonp"):
		return jsonPatch
	case starts("#cloud-config"):
		return cloudConfig
	case starts("#include"):
		return include
	case starts("#!"), starts("#cloud-boothook"), starts("#part-handler"), starts("#upstart-job"):
		return script
	case strings.HasPrefix(strings.ReplaceAll(start, " ", ""), "##template:jinja"):
		return template
	}
	for line := range strings.Lines(start) {
		if strings.TrimSpace(line) == "" || strings.HasPrefix(line, "#") || strings.HasPrefix(line, "--") {
			break
		}
		if strings.HasPrefix(line, "content-type:") {
			return mimeMessage
		}
	}
	return unmarked
}

// formOfType tells a form by its media type.
func formOfType(mediaType string) form {
	switch mediaType {
	case "text/cloud-config":
		return cloudConfig
	case "text/cloud-config-jsonp":
		return jsonPatch
	case "text/cloud-config-archive":
		return archive
	case "text/x-include-url", "text/x-include-once-url":
		return include
	case "text/jinja", "text/jinja2":
		return template
	case "text/cloud-boothook", "text/part-handler", "text/upstart-job":
		return script
	case "", "text/plain", "text/x-not-multipart", "application/octet-stream", "message/rfc822":
		return unmarked
	}
	switch {
	case strings.HasPrefix(mediaType, "text/x-shellscript"):
		return script
	case strings.Contains(mediaType, "gzip"), strings.Contains(mediaType, "gunzip"), strings.Contains(mediaType, "compress"),
		strings.HasPrefix(mediaType, "multipart/"):
		return unmarked
	}
	return foreign
}
